"""After a jump, a loop has the items, the values and the thresholds of the real run."""

import random

import pytest

from trainer_plugins._rehearsal.check.job.later.items import ReadingLimits

BATCHES = "def batches(n):\n for start in range(0, n, 4):\n  yield list(range(start, n)[:4])\n"


@pytest.mark.parametrize(
    "items",
    [
        "batches(4001)",
        "list(batches(4001))",
        "enumerate(range(0, 4001, 4))",
        "zip(range(9999), batches(4001))",
        "([n] for n in range(1001))",
        "numpy.arange(1001)",
        "numpy.linspace(1, 0, 1001)",
        "dict(enumerate(batches(4001))).items()",
        "iter(iter(list(batches(4001))).__next__, None)",
        "itertools.chain(batches(2000), batches(2001))",
        "tqdm(batches(4001))",
        "enumerate(tqdm(list(batches(4001))), 1)",
        "tqdm(enumerate(batches(4001)))",
    ],
)
@pytest.mark.parametrize("passes", [1, 3])
def test_a_loop_over_its_own_items_comes_to_the_real_ones(items, passes, run):
    body = f"""import numpy
from tqdm import tqdm
{BATCHES}for epoch in range(2):
    for item in {items}:
        count += 1
        if count % {passes} == 0:
            step()
        if count == 600:
            log.insert(0, repr(item))
        note((count, repr(item)))
return item, count"""
    real, steered = run(body, is_steered=False), run(body, most=40)
    assert (steered.log[0], steered.result) == (real.log[0], real.result)
    assert set(steered.log) <= set(real.log)


@pytest.mark.parametrize("seed", range(60))
def test_every_item_is_the_real_one_whatever_the_lengths(seed, run):
    draw = random.Random(seed)
    rows, passes = draw.choice([draw.randint(4, 60), draw.randint(60, 900)]), draw.randint(1, 4)
    items = draw.choice(["batches({})", "list(batches({}))"]).format(f"{rows} + epoch % 2")
    body = f"""{BATCHES}for epoch in range({draw.randint(1, 6)}):
    for n, item in enumerate({items}):
        if (n + 1) % {passes} == 0:
            step()
        if n == {draw.randint(0, rows // 4)}:
            pass
        note((epoch, n, *item))"""
    real, steered = run(body, is_steered=False), run(body)
    assert set(steered.log) <= set(real.log), body


def test_a_jump_does_not_pass_a_generators_end(run):
    body = (
        f"{BATCHES}for n, _ in enumerate(batches(400)):\n step()\n if n == 5000: note(n)\nreturn n"
    )
    done = run(body)
    assert (done.log, done.result) == ([], 99)


@pytest.mark.parametrize("length", range(2, 9))
def test_an_iterator_that_begins_anew_is_not_asked_past_its_end(length, run):
    body = f"""class Batches:
    taken = 0
    def __iter__(self): return self
    def __next__(self):
        self.taken = self.taken + 1 if self.taken < {length} else 0
        if not self.taken: raise StopIteration
        return [self.taken]
batches = Batches()
for epoch in range(3):
    for batch in wrapped(batches):
        step()
    note((batch, batches.taken))"""
    assert run(body).log == run(body, is_steered=False).log


def test_a_count_of_the_generators_is_not_raised_twice(run):
    body = """def rows():
    start = 0
    for _ in range(900):
        yield [start]
        start += 2
for n, row in enumerate(rows()):
    step()
    if n == 500: note(row)
return row"""
    done = run(body)
    assert (done.log, done.result) == ([[1000]], [1798])


@pytest.mark.parametrize("head", ["while True", "for n in range(9999):\n  step()\n  if True"])
def test_a_generator_that_has_no_end_or_that_trains_is_not_read_on(head, run):
    body = f"def rows():\n {head}: note(1); yield [0]\nfor row in rows():\n step()"
    assert len(run(body).log) < 9


def test_a_worker_that_waits_for_the_loop_leaves_it_waiting_for_nothing(run):
    body = """import queue, threading
free, full = queue.Queue(), queue.Queue()
def fill():
    for slot in iter(free.get, None):
        full.put([slot])
(worker := threading.Thread(target=fill)).start()
try:
    free.put(0)
    for (slot,) in (full.get(timeout=5) for _ in range(9999)):
        step()
        free.put(slot)
finally:
    free.put(None)
    worker.join()"""
    assert run(body).steps < 9


def test_a_slow_generator_is_read_for_a_limited_time(run, monkeypatch):
    monkeypatch.setattr(ReadingLimits, "seconds", 0.05)
    body = """import time
for n, row in enumerate(time.sleep(0.01) for _ in range(9999)):
    step()
    if n == 5000: note(n)"""
    assert run(body).log == [5000]


@pytest.mark.parametrize(
    "statement",
    [
        "rate *= 0.999",
        "rate /= 1.001",
        "rate = decay * rate",
        "rate = max(0.05, rate * decay)",
        "rate = numpy.minimum(rate + 1e-3, 3.5)",
        "rate = 1 - (1 - rate / 2) * decay",
        "rate, count = rate * decay, count + 1",
        "if rate > 0.25: rate *= decay",
        "settings.end = round(settings.end * decay); rate = settings.end",
    ],
)
def test_a_value_that_decays_ends_as_in_the_real_run(statement, run):
    body = f"""import numpy
rate, decay = 1.0, 0.999
for epoch in range(5):
    for n in range(1000):
        step()
        {statement}
return rate, count"""
    assert run(body).result == run(body, is_steered=False).result


@pytest.mark.parametrize("seed", range(30))
def test_a_branch_that_waits_for_a_decay_runs_when_it_really_would(seed, run):
    draw = random.Random(seed)
    test = f"if rate < {draw.uniform(0.01, 0.9)}{draw.choice(['', ' and n % 50 == 7'])}:"
    lines = [f"{test} note((epoch, n, rate)){draw.choice(['', '; return'])}", "rate *= 0.999"]
    first, second = draw.sample(lines, 2)
    body = f"""rate = 1.0
for epoch in range(30):
    for n in range({draw.randint(200, 900)}):
        step()
        {first}
        {second}
return rate"""
    real, steered = run(body, is_steered=False), run(body)
    assert (steered.log[0], steered.result) == (real.log[0], real.result), body


@pytest.mark.parametrize(
    "statement",
    [
        "factor = 1 + 1 / (2 + n % 2); size *= factor",
        "size = 1\n for side in (2, 2): size = size * side",
        "size = min([size, 2]); size = [size]; size = min(size)",
        "size = size * wrapped(1.5)",
        "link = settings; size, link = max(size, link.start), None",
    ],
)
def test_a_statement_that_is_no_plain_recurrence_is_not_repeated(statement, run):
    assert run(f"size = 1\nfor n in range(9000):\n step()\n {statement}\nreturn size").result < 20


SCHEDULES = [
    "if n in marks: note(n)",
    "if table.get(n): note(n)",
    "if marks and n == marks[0]: note(marks.pop(0))",
    "if n >= (marks + [10**9])[count]: count += 1; note(n)",
    "if bisect.bisect(marks, n) > count: count += 1; note(n)",
    "if n >= due: due = due * 2 + 300; note(n)",
    "if n - due >= 9000: due = n; note(n)",
]


@pytest.mark.parametrize("branch", SCHEDULES)
@pytest.mark.parametrize("seed", range(4))
def test_each_turn_of_a_schedule_is_run_while_that_is_affordable(branch, seed, run):
    draw = random.Random(seed)
    marks = sorted(draw.sample(range(20, 50_000, 7), draw.randint(3, 8)))
    loops = ["for n in range(50_000):", "for epoch in range(50):\n for m in range(1000):"][seed % 2]
    body = f"""import bisect
marks, due = {marks}, 0
table = dict.fromkeys(marks, True)
{loops}
    n = {["n", "epoch * 1000 + m"][seed % 2]}
    step()
    {branch}"""
    real = run(body, is_steered=False).log
    assert run(body, affords=200).log == real


def test_a_threshold_that_moves_for_ever_is_followed_a_few_times(run):
    body = (
        "due = 50\nfor n in range(10**6):\n step()\n if n >= due: due = n + 50; note(n)\nreturn n"
    )
    done = run(body, affords=200)
    assert (done.log[:3], done.result, done.steps < 60) == ([50, 100, 150], 10**6 - 1, True)


@pytest.mark.parametrize("head", ["range({})", "tqdm.trange({})", "tqdm.tqdm(sorted(range({})))"])
def test_a_loop_whose_bound_comes_from_a_call_runs_to_its_real_end(head, run):
    body = f"""import tqdm
config = {{"steps": 700}}
for n in {head.format('config.get("steps")')}:
    step()
    if n == 5_000: note("too far")
return n"""
    done = run(body)
    assert (done.log, done.result) == ([], 699)


EPOCHS = [
    "for n in iter(range(size()))",
    "for n, _ in enumerate([0.5] * size())",
    "for _, n in itertools.product([0], range(size()))",
    "for n in itertools.takewhile(lambda n: n < size(), itertools.count())",
    "for n in (n for n in range(size()))",
]


@pytest.mark.parametrize("head", EPOCHS)
def test_epochs_of_unknown_length_are_read_to_their_real_end(head, run):
    body = f"""size = lambda: 300
{head}:
    for batch in range(50):
        step()
    if n == 299: note("last")
    if n == 1_000: note("too far")"""
    assert run(body, most=400).log == ["last"]
