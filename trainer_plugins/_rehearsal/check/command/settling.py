"""Finds out whose fault an error is, by running the job again with fewer departures.

An error that comes again with no departure before it is the job's crash. One whose place a later
run gets past was ours. Any other stays unconfirmed: it is called neither clean nor the job's.
"""

import dataclasses
from collections.abc import Callable

from trainer_plugins._core.findings.finding import counted

from ...failures import Cause
from ..messages import CUTS, Departure, Rerun
from .verdict import Unsettled, Verdict, joined

_RUNS = {
    Departure.EVALUATION: "with whole evaluations",
    Departure.JUMP: "with whole evaluations and no jumps",
    Departure.STEPS: "with every step",
}
RunAgain = Callable[[Rerun, float, str], Verdict]  # gets its CPU seconds, and words for the user


def settle(verdict: Verdict, run_again: RunAgain, seconds: float) -> Verdict:
    """The reruns share `seconds` of CPU time. The findings are those of all runs together."""
    doubts, without, tried = list(filter(None, [verdict.doubt])), frozenset[Departure](), []
    is_whole = False  # A run that knows no places never gets past them, and so makes no cut.
    while seconds > 0 and not is_whole and (kind := _next_to_remove(doubts, without)):
        is_whole, without = kind in without, frozenset(CUTS[: CUTS.index(kind) + 1])
        rerun = Rerun(without, () if is_whole else tuple(doubt.place for doubt in doubts))
        again = run_again(rerun, seconds, _RUNS[kind])
        if again.is_interrupted:
            return again
        seconds -= again.cpu_seconds
        if again.failure and again.failure.cause is Cause.TIMEOUT:
            steps = counted(again.coverage.all_steps, "step")
            tried.append(f"a run {_RUNS[kind]} passed {steps} before its time was up")
            verdict = joined(verdict, again.with_its_sure_findings())
            break
        verdict = dataclasses.replace(joined(again, verdict), report=joined(verdict, again).report)
        others = [doubt for doubt in _still_open(doubts, again, without) if not again.has(doubt)]
        if again.failure and not again.doubt:  # It has met a fault, or could not be checked.
            left = (doubt for doubt in others if not again.has_proved(doubt))
            return verdict.with_notes(*(doubt.failure.message for doubt in left))
        is_met = any(map(again.has, doubts))
        tried.append(f"a run {_RUNS[kind]} {'met it too' if is_met else 'did not come there'}")
        doubts = [*others, *filter(None, [again.doubt])]
        tried = tried if is_met or others else []
    if not doubts:
        return verdict
    doubt = doubts[0]
    notes = (other.failure.message for other in doubts[1:])
    return verdict.left_with(dataclasses.replace(doubt, tried=tuple(tried))).with_notes(*notes)


def _next_to_remove(doubts: list[Unsettled], without: frozenset[Departure]) -> Departure | None:
    """A run with every step is cut again once it is past its places, and may fail anew there."""
    before = {kind for doubt in doubts for kind in doubt.kinds}
    if Departure.STEPS in without & before:
        return Departure.STEPS
    return next((kind for kind in CUTS if kind in before - without), None)


def _still_open(
    doubts: list[Unsettled], again: Verdict, without: frozenset[Departure]
) -> list[Unsettled]:
    """A run that skips an error's place cannot clear it, unless it is the real run up to there."""
    has_finished = again.failure is None and not again.coverage.stopped
    return [
        doubt
        for number, doubt in enumerate(doubts)
        if number not in again.passed
        if not (has_finished and doubt.kinds.intersection(CUTS) <= without)
    ]
