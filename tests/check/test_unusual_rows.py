"""An unusual batch is found, and its row is named. No process is started."""

import dataclasses
import math
from types import SimpleNamespace

import datasets
import numpy
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

from trainer_plugins._core.findings.finding import Finding
from trainer_plugins._rehearsal.check.job.rows import blame
from trainer_plugins._rehearsal.check.job.rows.arrow import Columns
from trainer_plugins._rehearsal.check.job.rows.passes import Pass, PassPlan
from trainer_plugins._rehearsal.check.job.rows.rereading import Rereading
from trainer_plugins._rehearsal.check.job.rows.sources import Budget
from trainer_plugins._rehearsal.check.job.rows.survey import MAX_PICKS, Survey
from trainer_plugins._rehearsal.check.job.rows.traits import Measure, Trait, traits_of

ALL = Budget(math.inf, math.inf, math.inf, lambda rows: None)


class Rows(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        for row in self.rows:
            if isinstance(row, Exception):
                raise row
            yield row


def started(dataset, size=2, collate=default_collate, head=3, sees_rows=True, **plan):
    """A pass whose first batches have been read. It is fed as `Rows` would feed it."""
    loader = DataLoader(dataset, size, collate_fn=collate)
    current = Pass(loader, "train.py:1#1/1", traits_of)
    current.follow(PassPlan(is_training=True, **plan), lambda stack: None)
    if isinstance(dataset, Rows):
        watched = current.source.collate if sees_rows else collate
        current.connect(iter(DataLoader(dataset, size, collate_fn=watched)).__next__, [])
    else:
        sampler = iter(loader.batch_sampler)

        def read():
            return collate([dataset[i] for i in current.on_indices(next(sampler), sampler)])

        current.connect(read, [])
    for _ in range(head):
        current.read()
    return current


def cut(current):
    current.cut(sorted(current.pick(ALL, set(Measure))), current.count)
    return current


def finding(problem="it failed", kind="crash"):
    return Finding(kind, "train.py", 1, "unknown", 1, "", problem, "main", "", repaired=False)


def blamed(current, **words):
    """The finding for an error in the batch that was read last."""
    found, rows = finding(**words), SimpleNamespace(budget=lambda current: ALL)
    blame.blame(rows, found, current, len(current.delivered) - 1)
    return found


def values(count=40, **special):
    return [torch.tensor([special.get(f"at{number}", 5)]) for number in range(count)]


def test_a_streams_extreme_row_is_kept_and_named():
    current = cut(started(Rows(values(at27=9))))
    assert current.read().flatten().tolist() == [5, 9]
    assert blamed(current).subject == "row 27 of the training stream"


def test_a_stream_keeps_only_the_batches_that_hold_a_record():
    current = cut(started(Rows([torch.tensor([n]) for n in range(1000)])))
    assert len(current.source.kept) <= 128
    assert current.read().flatten().tolist() == [998, 999]


def test_a_stream_that_raises_does_so_in_the_jobs_own_loop():
    current = cut(started(Rows([*values(20), KeyError("text")])))
    with pytest.raises(KeyError, match="text"):
        current.read()


def test_a_row_of_a_stream_that_its_collator_refuses_is_named():
    rows = values()
    rows[31] = None
    current = cut(started(Rows(rows), collate=torch.stack))
    with pytest.raises(TypeError):
        current.read()
    assert "row 31 of the training stream, which cannot be read" in blamed(current).problem


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"x": x}, lambda x: (x, x)])
def test_the_rows_of_a_stream_are_counted_where_workers_hide_them(wrap):
    current = cut(started(Rows(list(map(wrap, values(41)))), sees_rows=False))
    assert current.source.rows_seen == 41


def test_the_row_that_is_unlike_the_rest_of_its_batch_is_named():
    rows = values()
    rows[22] = torch.tensor([5, 5])
    current = cut(started(rows, size=4, collate=torch.stack))
    with pytest.raises(RuntimeError, match="equal size"):
        current.read()
    assert blamed(current).subject == "row 22 of the training set"


def test_a_fault_in_the_first_steps_names_its_row_in_the_set_before_the_split():
    current = started(Subset(values(at15=-7), range(10, 40)), head=3)
    found = blamed(current, problem="index -7 is outside 0 to 9", kind="index")
    assert found.subject == "row 5 (row 15 before it was split) of the training set"


def test_a_fault_in_the_very_first_batch_names_no_row():
    found = blamed(started(values(at1=-7), head=1), problem="index -7 is outside", kind="index")
    assert (found.subject, found.problem) == (None, "index -7 is outside")


def test_a_row_of_a_large_table_is_found_by_its_columns():
    table = datasets.Dataset.from_dict({"y": [7 if n in (900, 1700) else 1 for n in range(2000)]})
    current = cut(started(table))
    current.read()
    problem = blamed(current, problem="label 7 is outside 0 to 2", kind="index").problem
    assert problem.endswith("7 in y. The real run dies at step 451. Rows like it: 2")
    assert current.source.columns.rows_from(Trait(Measure.HIGHEST, "y"), 8) is None


def test_the_longest_text_of_a_table_is_found_unless_the_time_is_up():
    texts = ["long " * 9 if number == 9000 else "short" for number in range(10_000)]
    table, ends = datasets.Dataset.from_dict({"text": texts}), numpy.arange(10, 10_001, 10)
    columns = Columns(table, numpy.arange(10_000), ends)
    assert 900 in columns.extremes(math.inf)
    assert 900 not in columns.extremes(0)


@pytest.mark.parametrize("is_cut", [False, True])
def test_weights_that_are_not_finite_are_traced_to_such_a_row(is_cut):
    rows = [torch.tensor([math.nan if n == (21 if is_cut else 5) else 1.0]) for n in range(40)]
    current, found = started(rows), finding(kind="learning")
    if is_cut:
        cut(current).read()
    blame.blame_a_value(SimpleNamespace(recent=[current]), found)
    assert ("row 21 of" if is_cut else "one of the rows 4, 5 of") in found.problem
    assert "not finite" in found.problem


@pytest.mark.parametrize(("count", "last"), [(9, 1), (11, 2)])
def test_a_capped_last_batch_has_one_row_only_if_the_real_one_has(count, last):
    current = started(values(count), head=count // 2, real_size=4)
    assert len(current.read()) == last


def test_a_picture_without_its_placeholders_stands_out():
    def traits(ids, pictures):
        batch = {"input_ids": torch.tensor([ids])}
        batch |= {"pixel_values": torch.zeros(pictures, 3)} if pictures else {}
        found = traits_of(batch, placeholders={7})
        return {t.detail: v for t, v in found.items() if t.measure is Measure.PLACEHOLDERS}

    assert traits([7, 7, 7, 7], 2) == {"most": 2, "fewest": -2}
    assert traits([7, 1, 1, 1], 2)["fewest"] > -2
    assert traits([7, 7, 1, 1], 0)["most"] > 2


def test_dataclasses_and_lists_of_numbers_are_measured():
    batch = dataclasses.make_dataclass("Batch", ["labels"])([1, 4, 2])
    assert traits_of(batch)[Trait(Measure.HIGHEST, "labels")] == 4


def test_the_picks_are_limited_and_a_note_says_so(capsys):
    survey = Survey({})
    for position in range(MAX_PICKS + 1):
        survey.add(position, {Trait(Measure.HIGHEST, f"column {position}"): 1})
    assert len(survey.picks(set(Measure))) == MAX_PICKS
    assert f"only {MAX_PICKS} unusual ones run" in capsys.readouterr().err


def test_all_rows_are_read_again_and_whoever_masks_them_is_named():
    def mask_all(rows):
        return {"labels": torch.full((len(rows), 2), -100)}

    state = torch.get_rng_state()
    for labels, masker in (([1, 2], "the collator mask_all"), ([-100, -100], "the data set")):
        reading = Rereading(DataLoader([{"labels": labels}] * 40, collate_fn=mask_all))
        assert (sum(len(tokens.labels) for tokens in reading), reading.is_whole) == (40, True)
        assert reading.masker() == masker
    assert torch.get_rng_state().equal(state)


def test_rows_that_cannot_all_be_read_are_not_called_all():
    for loader in (DataLoader([{"labels": [1]}] * 20 + [None]), None):
        reading = Rereading(loader)
        assert (len(list(reading)), reading.is_whole) == (1 if loader else 0, False)
