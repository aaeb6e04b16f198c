"""The verdict is a function of what the ranks reported."""

import dataclasses

import pytest

from trainer_plugins import Finding
from trainer_plugins._core.findings.finding import RANK_GONE
from trainer_plugins._rehearsal.check.command import wording
from trainer_plugins._rehearsal.check.command.gathering import Reported
from trainer_plugins._rehearsal.check.command.verdict import Status, decide, of_both_runs
from trainer_plugins._rehearsal.check.messages import Coverage
from trainer_plugins._rehearsal.failures import Cause, Failure
from trainer_plugins._rehearsal.sandbox.effects import Denied, Effects, Withheld

CLEAN, FOUND, UNCHECKED = Status
RAN = Coverage(steps=3, used_device=True)


def finding(kind="operation", operation="mul", **fields):
    return Finding(kind, "train.py", 1, operation, 1, "fix", "problem", "f", "", **fields)


def verdict(cause=None, *findings, coverage=RAN, failure=(), **reported):
    ended = cause and Failure(
        cause, "any words", **{"details": "details", "time": 0} | dict(failure)
    )
    return decide(Reported(ended, findings, coverage=coverage, **reported))


REPAIRED, FATAL = finding(), finding("dtype", repaired=False)
GONE, TOO_LARGE = finding("hang", RANK_GONE, repaired=False), finding("memory", repaired=False)
STOPPED, CONSEQUENCE = dataclasses.replace(RAN, stopped=True), {"is_consequence": True}
DENIED = Effects(denied=(Denied("/log"),))


@pytest.mark.parametrize(
    ("decided", "status", "count"),
    [
        (verdict(), CLEAN, 0),
        (verdict(coverage=Coverage()), UNCHECKED, 0),
        (verdict(None, REPAIRED, REPAIRED), FOUND, 1),
        (verdict(ignored=(REPAIRED,), coverage=Coverage()), CLEAN, 0),
        (verdict(Cause.FAULT, FATAL), FOUND, 1),
        (verdict(Cause.FAULT, ignored=(FATAL,)), UNCHECKED, 0),
        (verdict(Cause.EXIT, FATAL, failure={"status": 1}), FOUND, 1),
        (verdict(Cause.EXIT, FATAL, failure={"status": 3}), UNCHECKED, 1),
        (verdict(Cause.EXIT, REPAIRED, failure={"status": 1}), UNCHECKED, 1),
        (verdict(Cause.FAULT, GONE, failure=CONSEQUENCE), FOUND, 1),
        (verdict(Cause.ERROR, GONE), UNCHECKED, 0),
        (verdict(Cause.FAULT, GONE, failure=CONSEQUENCE, coverage=STOPPED), CLEAN, 0),
        (verdict(Cause.ERROR, TOO_LARGE), FOUND, 1),
        (verdict(effects=DENIED), UNCHECKED, 0),
        (verdict(effects=Effects(withheld=(Withheld("`aws`"),))), CLEAN, 0),
        *((verdict(c, REPAIRED), UNCHECKED, 1) for c in Cause if c is not Cause.FAULT),
    ],
)
def test_the_status(decided, status, count):
    assert (decided.status, len(decided.report.findings)) == (status, count)


def test_deciding_changes_no_finding():
    assert (verdict(None, REPAIRED, REPAIRED).report.repairs, REPAIRED.count) == (2, 1)


def test_two_subjects_on_one_line_are_two_faults():
    rows = [finding("index", repaired=False, subject=f"row {n}") for n in (1, 2, 2)]
    assert wording.conclusion(verdict(None, *rows)) == "2 faults found"
    assert wording.conclusion(verdict(None, REPAIRED)) == "1 device mismatch found"
    assert "(would crash)" in str(rows[0])


def test_a_failure_after_a_withheld_request_names_the_flag():
    effects = Effects(withheld=(Withheld("a POST to judge", "judge"),))
    assert wording.conclusion(verdict(Cause.ERROR, effects=effects)) == (
        "could not check: any words, perhaps because we withheld a POST to judge: "
        "try --allow-host judge"
    )


def test_both_runs_of_gpu_count():
    both = of_both_runs(verdict(None, REPAIRED), verdict(Cause.TIMEOUT, REPAIRED, FATAL))
    assert [f.count for f in both.report.findings] == [1, 1]
    assert (both.status, both.failure.message) == (UNCHECKED, "at full size, any words")
