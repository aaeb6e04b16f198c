"""A user's loop is left, and its later branches are taken, wherever it stands in its function."""

import runpy
import textwrap

import pytest

from trainer_plugins._check.job.departures import Departures
from trainer_plugins._check.job.later.counters import counters_of, steady_counters
from trainer_plugins._check.job.later.loop_source import running_loops
from trainer_plugins._check.job.later.steering import Steering

SCRIPT = """
import contextlib, itertools, types
settings = types.SimpleNamespace(start=0, end=10**9)
def wrapped(values, name=None):
    log.append("made")
    return values
def train(end=10**9):
    count, is_done, bar = 0, False, range(end)
    look.append(lambda: (end, is_done, bar))
{}
log.append(train())
"""
LAST_IN_THEIR_FUNCTION = [
    "for n in range(end):\n step()",
    "for n in range(end): step()",
    "for n in bar:\n step()",
    "for n in range(settings.start + 1, settings.end // 2):\n step()",
    "for n, m in enumerate(wrapped(\n range(end),\n name=f'{end}',\n)):\n step()",
    "for n in itertools.count():\n step()",
    "for n in range(end):\n for m in range(end):\n  step()",
    "with contextlib.nullcontext():\n for n in range(end):\n  step()",
    "try:\n for n in range(end):\n  step()\nfinally:\n assert range(end) == bar",
    "if end:\n for n in range(end):\n  step()",
    "while count < end:\n step()\n count += 1",
    "while not is_done:\n step()",
    "while True:\n step()\n if count >= end:\n  break",
    "while True:\n step()\n if count >= end:\n  return",
]


def steered(body, tmp_path, act):
    """The script's globals. `act` gets the steering and the running loops at each step."""
    path, steps = tmp_path / "train.py", []
    path.write_text(SCRIPT.format(textwrap.indent(body, "    ")))
    steering = Steering(Departures(keeps_width=False), must_stay=bool)

    def step():
        steps.append(None)
        assert len(steps) < 20
        act(steering, [loop for loop in running_loops() if loop.frame.f_code.co_name == "train"])

    try:
        return runpy.run_path(str(path), {"step": step, "log": [], "look": []})
    finally:
        steering.forget()


def leave(steering, loops):
    assert all(map(steering.leave, loops))


@pytest.mark.parametrize("loop", LAST_IN_THEIR_FUNCTION)
def test_a_loop_that_ends_its_function_is_left_with_nothing_changed(loop, tmp_path):
    names = steered(loop, tmp_path, leave)
    assert names["log"] == ["made"] * ("wrapped" in loop) + [None]
    assert names["look"][0]() == (10**9, False, range(10**9))
    assert ("range" in names, names["settings"].end) == (False, 10**9)


def test_a_loop_that_returns_its_result_does_so(tmp_path):
    loop = "while True:\n step()\n count += 1\n if count >= end:\n  return 'model'"
    assert steered(loop, tmp_path, leave)["log"] == ["model"]


@pytest.mark.parametrize("head", ["while True", "for n in {10**9: bar}[end]"])
def test_a_loop_with_no_way_out_is_not_left(head, tmp_path):
    def try_to_leave(steering, loops):
        raise SystemExit(steering.leave(loops[0]))

    with pytest.raises(SystemExit, match="False"):
        steered(f"{head}:\n step()", tmp_path, try_to_leave)


def test_branches_are_taken_in_the_real_order_and_the_counter_keeps_its_value(tmp_path):
    loop = """for n in range(9):
    count += 1
    step()
    if count % 500 == 0:
        log.append(count)
    if count % 300 == 0:
        log.append(count)
return count"""
    names = steered(loop, tmp_path, lambda s, loops: s.enter_branches(loops[0], {"count": 10**4}))
    assert names["log"] == [300, 500, 9]


@pytest.mark.parametrize(("test", "taken"), [("n == 700", 700), ("n % 2 == 0", 4)])
def test_a_branch_that_waits_for_two_counters_is_taken(test, taken, tmp_path):
    loop = f"""for epoch in range(2):
    for n in range(1, 5):
        if {test} and epoch > 6:
            log.append((epoch, n))
        if (epoch, n) == (0, 2):
            step()
return epoch, n"""

    def act(steering, loops):
        steering.enter_branches(loops[0], {"n": 999})
        steering.enter_branches(loops[1], {"epoch": 9})

    assert steered(loop, tmp_path, act)["log"] == [(7, taken), (1, 4)]


def test_a_counter_gets_only_a_value_that_the_real_run_gives_it(tmp_path):
    loop = """for n in range(9):
    count += 48
    step()
    if count > 1000:
        log.append(count)
    if count % 2:
        log.append("odd")
return count"""
    names = steered(loop, tmp_path, lambda s, loops: s.enter_branches(loops[0], {"count": 10**4}))
    assert names["log"] == [1008, 9 * 48]


def test_a_branch_is_taken_in_the_call_that_follows_a_left_loop(tmp_path):
    phases = """def train(last):
    for n in range(last):
        step()
        if n == 700:
            log.append(n)
for n in range(end):
    step()
train(9)"""

    def act(steering, loops):
        if len(loops) == 1 and "last" in loops[0].frame.f_code.co_varnames:
            steering.enter_branches(loops[0], {"n": 999})
        else:
            leave(steering, loops)

    assert steered(phases, tmp_path, act)["log"] == [700, None]


HELPERS = """
import contextlib, types
def note(number, every=500, *, is_on=True):
    if is_on and number % every == 0:
        log.append(number)
@contextlib.contextmanager
def quiet():
    yield
@quiet()
def skipping(number):
    if number % 700 or number == 0:
        return
    log.append(number)
def twice(number):
    note(number, 300)
    if number % 200 == 0:
        log.append(-number)
def shadowing(count):
    count = 7
    if count % 500 == 0:
        log.append(count)
class Job:
    count, every, state = 0, 400, {{}}
    def save(self):
        if self.count % self.every == 0:
            log.append(self.count)
job = Job()
for n in range(9):
    count = job.count = job.state['n'] = n + 1
    step()
{}
return count, job.count"""


@pytest.mark.parametrize(
    ("statement", "taken"),
    [
        ("note(count)", [500]),
        ("note(every=2 * 400, number=count + 1)", [800]),
        ("note(count, 10**5)", []),
        ("skipping(count)", [700]),
        ("twice(count)", [600, -600]),
        ("shadowing(count)", []),
        ("job.save()", [400]),
        ("if count % 900:\n continue\nlog.append(count)", [900]),
        ("if count < 900:\n pass\nelse:\n log.append(count)", [900]),
        ("is_due = count % 900 == 0\nif log == [] and is_due:\n log.append(count)", [900]),
        ("if job.state['n'] % 900 == 0:\n log.append(job.state['n'])", [900]),
    ],
)
def test_a_branch_is_taken_however_it_is_written(statement, taken, tmp_path):
    def act(steering, loops):
        counters = ["count", "job.count", "job.state['n']"]
        steering.enter_branches(loops[0], dict.fromkeys(counters, 10**4))

    names = steered(HELPERS.format(textwrap.indent(statement, "    ")), tmp_path, act)
    assert names["log"] == [*taken, (9, 9)]


KEEPERS = """
global total
total = 0
class Job:
    count = 0
    def before(self):
        self.count += 1
        if self.count % 500 == 0:
            log.append(self.count)
    def after(self):
        if self.count % 500 == 499:
            log.append(self.count + 1)
        self.count = self.count + 1
    def deeper(self):
        self.add()
        if self.count == 500:
            log.append(self.count)
    def add(self):
        self.count += 1
def in_a_global():
    global total
    total += 1
    if total % 500 == 0:
        log.append(total)
job = Job()
for n in range(9):
    step()
    {}
return job.count + total"""


@pytest.mark.parametrize("call", ["job.before()", "job.after()", "job.deeper()", "in_a_global()"])
def test_a_counter_that_a_called_function_keeps_is_set_and_goes_on_counting(call, tmp_path):
    def act(steering, loops):
        steering.enter_branches(loops[0], dict.fromkeys(counters_of(loops[0]), 10**4))

    assert steered(KEEPERS.format(call), tmp_path, act)["log"] == [500, 9]


@pytest.mark.parametrize(
    ("statement", "is_steady"),
    [
        ("count += 1", True),
        ("count = count + len(bar)", True),
        ("count = 7 * n + 1", True),
        ("other += 1\ncount = other * 4", True),
        ("if end:\n count += 1", True),
        ("if n % 100 == 99:\n count += 1", True),
        ("try:\n pass\nexcept StopIteration:\n count += 1", True),
        ("count += 1\nif count == 4:\n count = 0", True),
        ("if not end:\n count += 1", False),
        ("if n == 0:\n count += 1", False),
        ("try:\n pass\nexcept MemoryError:\n count += 1", False),
        ("try:\n pass\nexcept:\n count += 1", False),
        ("count += int(is_done)", False),
        ("count = end + 512", False),
        ("count += 1\nif is_done:\n count = 0", False),
    ],
)
def test_only_what_rises_in_any_run_counts_the_steps(statement, is_steady, tmp_path):
    seen = []
    loop = f"other = 0\nfor n in range(6):\n{textwrap.indent(statement, ' ')}\n step()"
    steered(loop, tmp_path, lambda _, loops: seen.append(steady_counters(loops[0], len(seen) + 1)))
    assert ("count" in seen[-1]) == is_steady
