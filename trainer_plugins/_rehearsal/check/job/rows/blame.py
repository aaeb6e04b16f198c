"""Tells which row made a batch fail, when the real run would reach it, and how many are like it."""

import collections
import math
import re
from typing import Any, NamedTuple

from torch.utils.data import Subset

from trainer_plugins._core import peers
from trainer_plugins._core.findings.finding import Finding, Kind, counted, listed

from .origins import origin_of
from .passes import Delivery, Pass, Stack, is_making_a_batch
from .reader import Rows
from .sources import Stream
from .traits import ERROR, FEWEST_ROWS, Measure, Trait, Traits, beyond, by_weight

_MAX_SEARCHED = 32  # batches whose rows are read one by one
_AHEAD = 2  # batches that a reader may hold beyond a step's
_PLAIN_CAUSES = (Measure.ERROR, Measure.FORM, Measure.NOT_FINITE, Measure.FEWEST_ROWS)
_BY_NUMBER = (Measure.HIGHEST, Measure.LOWEST, Measure.LONGEST)


class FaultyRows(NamedTuple):
    """The rows that have a failing trait. `total` counts them.

    `rows` holds the first one that the run reaches, or its whole batch if no row fails alone.
    """

    rows: list[Any]
    position: int
    total: int
    is_exact: bool


def failing_batch(rows: Rows, stack: Stack) -> tuple[Pass, int] | None:
    """The pass and the number of the batch in which an error arose, if it did in one."""
    is_reading = is_making_a_batch(frame for frame, _ in stack)
    for current in reversed(rows.recent):
        number, count = current.running(stack), len(current.delivered)
        if is_reading and count and ERROR in current.delivered[-1].traits:
            return current, count - 1
        if not is_reading and number is not None:
            return current, number
    return None


def picking_pass(rows: Rows, stack: Stack) -> Pass | None:
    """The pass that has given the running step a picked batch, if one has."""
    if (batch := failing_batch(rows, stack)) is None:
        return None
    current, number = batch
    step = current.delivered[max(number + 1 - current.plan.step_size, 0) : number + 1]
    return current if any(given.is_picked for given in step) else None


def blame(rows: Rows, finding: Finding, current: Pass, number: int) -> bool:
    """Adds the row to a fatal finding, if one stands out. Returns whether its batch was picked."""
    is_past_the_shortest = number > current.last_common or current.has_ended
    if finding.kind == Kind.HANG and current.agreed.lengths and is_past_the_shortest:
        counts = " and ".join(f"{length:,}" for length in sorted(current.agreed.lengths))
        finding.problem += f". The ranks' loaders end after different counts of batches: {counts}"
        finding.fix = "give each rank the same number of batches, or loop under DDP's join()"
        return True
    for each in (p for p in (current, *current.beside) if 0 <= number < len(p.delivered)):
        given, ran = each.delivered[number], each.traits_before(number)
        if cause := _cause(given, ran, finding):
            if each.survey is None:
                each.look(rows.budget(each), ran)
            _describe(finding, each, given, *cause)
            return given.is_picked
    return False


def blame_a_value(rows: Rows, finding: Finding) -> None:
    """Add the row to a finding of weights that are not finite, if a recent batch was not either."""
    for current in list(rows.recent)[-1:]:
        start = max(len(current.delivered) - current.plan.step_size - _AHEAD, 0)
        for number, given in enumerate(current.delivered[start:], start):
            for trait in (t for t in given.traits if t.measure is Measure.NOT_FINITE):
                if current.survey is None:  # the pass goes on, so nothing may be read from it
                    rows_named = name_rows(current, given.rows)
                    finding.problem += f". The cause is {rows_named}, which {trait.describe(1)}"
                elif trait not in current.traits_before(number):
                    _describe(finding, current, given, trait, 1)
                return


def _cause(given: Delivery, ran: Traits, finding: Finding) -> tuple[Trait, float] | None:
    """The trait, and the least of it that fails too.

    A batch is to blame only if others have passed, and it has what they had not. The numbers in
    the message then tell which of its traits is the cause, and from which value on.
    """
    unusual = beyond(given.traits, ran) if ran and given.position is not None else {}
    numbers = {float(n) for n in re.findall(r"(?<![\w.])-?\d+", finding.problem)}
    can_be_told = given.is_picked or finding.kind == Kind.INDEX
    for trait in by_weight(t for t in unusual if t.measure in _BY_NUMBER and can_be_told):
        value, passed = unusual[trait], ran.get(trait, 0)
        if trait.measure is Measure.LOWEST:
            if value > 0 and -value in numbers:
                return trait, value
        elif (offset := _offset(trait, value, numbers)) is not None:
            limits = [n + offset for n in numbers if max(passed, 1) <= n + offset < value]
            return trait, max(limits) + 1 if limits else value
    for trait in by_weight(unusual):
        if given.is_picked or (trait.measure in _PLAIN_CAUSES and finding.kind != Kind.HANG):
            return trait, unusual[trait]
    return None


def _offset(trait: Trait, value: float, numbers: set[float]) -> int | None:
    """A message may name a length, or the last position in it."""
    offsets = (0, 1) if trait.measure is Measure.LONGEST else (0,)
    return next((offset for offset in offsets if value - offset in numbers), None)


def faulty_rows(current: Pass, trait: Trait, least: float) -> FaultyRows | None:
    source = current.source
    if source.columns and trait is not ERROR and (found := source.columns.rows_from(trait, least)):
        return FaultyRows([found[0]], *found[1:], is_exact=True)
    assert current.survey is not None
    positions = current.survey.positions_from(trait, least)
    known = [position for position in positions if source.rows_at(position)][:_MAX_SEARCHED]
    if not known:
        return None
    by_batch = [_rows_with(source.traits_by_row(position), trait, least) for position in known]
    count = sum(len(rows) or 1 for rows in by_batch) + len(positions) - len(known)
    is_whole = source.seen >= min(source.length or math.inf, current.plan.reach)
    is_exact = is_whole and len(known) == len(positions)
    return FaultyRows(by_batch[0][:1] or source.rows_at(known[0]), known[0], count, is_exact)


def _rows_with(alone: list[tuple[Any, Traits]], trait: Trait, least: float) -> list[Any]:
    """Returns the rows with the trait, or else those that are unlike the rest of their batch."""
    if found := [row for row, traits in alone if traits.get(trait, -math.inf) >= least]:
        return found
    shapes = [frozenset(_shape(traits).items()) for _, traits in alone]
    usual, count = next(iter(collections.Counter(shapes).most_common()), (None, 0))
    is_clear = count > len(shapes) / 2
    return [row for (row, _), s in zip(alone, shapes, strict=True) if is_clear and s != usual]


def _shape(traits: Traits) -> Traits:
    return {t: v for t, v in traits.items() if t.measure in (Measure.FORM, Measure.LONGEST)}


def name_rows(current: Pass, rows: list[Any]) -> str:
    dataset = current.loader.dataset
    shown, origin = zip(*(origin_of(dataset, row) for row in rows), strict=True)
    words = f"row {shown[0]}" if len(rows) == 1 else f"one of the rows {listed(map(str, shown), 8)}"
    if isinstance(dataset, Subset) and len(rows) == 1:
        words += f" (row {dataset.indices[rows[0]]} before it was split)"
    role = "training" if current.plan.is_training else "evaluation"
    kind = "stream" if isinstance(current.source, Stream) else "set"
    return f"{words} of the {origin[0]}{role} {kind}"


def moment_of(current: Pass, position: int) -> str:
    if current.plan.is_training:
        epoch = " of that epoch" if current.plan.follows_a_cut else ""
        return f"at step {int(position // current.plan.per_step) + 1:,}{epoch}"
    return f"at batch {position + 1:,} of the evaluation"


def _describe(finding: Finding, current: Pass, given: Delivery, trait: Trait, least: float) -> None:
    position, finding.problem = given.position or 0, finding.problem.rstrip(".")
    if trait is FEWEST_ROWS:
        is_real = given.is_picked or not current.plan.real_size
        position = position if is_real else (current.source.length or 1) - 1
        rows, finding.subject = name_rows(current, given.rows), "the last batch"
        finding.problem += (
            f". The epoch's last batch has {counted(len(given.rows), 'row')}, with {rows}, "
            f"and the real run dies {moment_of(current, position)}"
        )
        fix = "leave that batch out, with dataloader_drop_last (drop_last)"
        finding.fix = f"{finding.fix}. Or {fix}" if finding.fix else fix
        return
    found = faulty_rows(current, trait, least) or FaultyRows(given.rows, position, 1, False)
    if not found.rows:
        return
    alone = dict(current.source.traits_by_row(found.position)).get(found.rows[0], {})
    what = trait.describe(alone.get(trait, given.traits[trait]))
    count = f"{'' if found.is_exact else 'at least '}{found.total:,}"
    finding.subject = name_rows(current, found.rows)
    fate = "meets it" if finding.kind == Kind.LEARNING else "dies"
    finding.problem += (
        f". The cause is {finding.subject}, which {what}. The real run {fate} "
        f"{moment_of(current, found.position)}. Rows like it: {count}"
    )
    if peers.has_peers() and not current.plan.is_dealt_out:
        finding.problem += " on this rank"
