"""A user's loop runs its first iterations, each later one that does something new, and its last."""

import random
import sys
import textwrap

import pytest

from trainer_plugins import Report
from trainer_plugins._rehearsal.check.command import wording
from trainer_plugins._rehearsal.check.command.verdict import Verdict
from trainer_plugins._rehearsal.check.job.later.comparisons import Site
from trainer_plugins._rehearsal.check.job.later.rewriting import HOOKS


def test_a_count_of_steps_is_followed_if_an_epoch_ends_within_an_accumulation(run):
    body = """
        for epoch in range(500):
            for n in (0, 1, 2, 3, 4):
                if n % 2 == 1 or n == 4:
                    step()
                    count += 1
                    if count == 700:
                        note(epoch)
    """
    job = run(textwrap.dedent(body), due_after=7)
    assert job.log == [233]


def test_a_count_that_adds_a_boolean_is_followed(run):
    body = """
        for n in range(9000):
            if is_due := n % 3 == 2:
                step()
            count += is_due
            if is_due and count == 700:
                note(n)
    """
    assert run(textwrap.dedent(body)).log == [2099]


@pytest.mark.parametrize(
    "loop",
    [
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
        "while True:\n step()",
        "[step() for n in range(end)]",
        "{n: step() for n in bar}",
        "sum(step() or 0 for n in bar)",
    ],
)
def test_a_loop_ends_and_its_first_line_runs_once(loop, run):
    done = run(loop)
    assert (done.steps < 30, done.log) == (True, ["made"] * ("wrapped" in loop))


def test_loops_are_steered_under_a_debugger(run):
    before = sys.gettrace()
    sys.settrace(lambda *event: None)
    try:
        assert run("for n in range(end):\n step()\nreturn n").result == 10**9 - 1
    finally:
        sys.settrace(before)


def test_a_loop_that_returns_its_result_does_so(run):
    loop = "while True:\n step()\n count += 1\n if count >= end:\n  return count"
    assert run(loop).result == 10**9


def test_branches_are_taken_in_the_real_order_and_none_past_a_break(run):
    loop = """for n in range(end):
    count += 1
    step()
    if count % 500 == 0:
        note(count)
    if count % 300 == 0:
        note(count)
    if count == 9_000:
        note("never")
    if n >= 700:
        break
return count"""
    done = run(loop)
    assert (done.log, done.result) == ([300, 500, 600], 701)
    assert done.steering.branches.not_taken == {"`if count == 9000` at train.py:16"}


@pytest.mark.parametrize(("test", "taken"), [("n == 700", 700), ("n % 400 == 0", 400)])
@pytest.mark.parametrize("order", ["{} and epoch > 6", "epoch > 6 and {}"])
def test_a_branch_that_waits_for_two_counters_is_taken(order, test, taken, run):
    loop = f"""for epoch in range(50):
    for n in range(1, 1000):
        step()
        if {order.format(test)}:
            note((epoch, n))
return epoch, n"""
    done = run(loop)
    assert (done.log[0], done.result) == ((7, taken), (49, 999))


def test_a_counter_gets_only_a_value_that_the_real_run_gives_it(run):
    loop = """for n in range(900):
    count += 48
    step()
    if count > 1000:
        note(count)
    if count % 2:
        note("odd")
return count"""
    done = run(loop)
    assert (done.log[0], "odd" in done.log, done.result) == (1008, False, 900 * 48)


HELPERS = """
def tell(number, every=500, *, is_on=True):
    if is_on and number % every == 0:
        note(number)
def skipping(number):
    if number % 700 or number == 0:
        return
    note(number)
def shadowing(count):
    count = 7
    if count % 500 == 0:
        note(count)
def seldom(number):
    if number % 900 == 0:
        note(number)
class Job:
    count, every, state = 0, 400, {{"n": 0}}
    def save(self):
        if self.count % self.every == 0:
            note(self.count)
job = Job()
for n in range(9_999):
    count = n + 1
    job.count += 1
    job.state['n'] = job.state['n'] + 1
    step()
{}
return count, job.count, job.state['n']"""


@pytest.mark.parametrize(
    ("statement", "taken"),
    [
        ("tell(count)", [500]),
        ("tell(every=2 * 400, number=count + 1)", [800]),
        ("tell(count, 10**5)", []),
        ("tell(count, 600), tell(count, 700)", [600, 700]),
        ("skipping(count)", [700]),
        ("shadowing(count)", []),
        ("job.save()", [400]),
        ("if count % 100 == 0:\n seldom(count)", [900]),
        ("if count % 900:\n continue\nnote(count)", [900]),
        ("if count < 900:\n pass\nelif not log:\n note(count)", [900]),
        ("is_due = count % 900 == 0\nif log == [] and is_due:\n note(count)", [900]),
        ("if job.state['n'] % 900 == 0:\n note(job.state['n'])", [900]),
        ("note(count) if count == 900 else None", [900]),
        ("count % 900 == 0 and note(count)", [900]),
        ("count % 900 or note(count)", [900]),
        ("if count in (800, 20_000):\n note(count)", [800]),
        ("if 0.5 <= count / 1800 < 0.5001:\n note(count)", [900]),
        ("if count == len(range(9_999)):\n note(count)", [9_999]),
        ("if count in {800: 'a'}:\n note(count)", [800]),
        ("rest = count % 900\nif rest == 0:\n note(count)", [900]),
        ("_, rest = divmod(count, 900)\nif not rest:\n note(count)", [900]),
        ("phase = count // 900\nif phase == 1:\n note(count)", [900]),
        ("progress = count / 1800\nif 0.5 <= progress < 0.5001:\n note(count)", [900]),
        ("match count:\n case 800 | -1:\n  note(count)\n case _:\n  pass", [800]),
        ("'%d' % count, b'%d' % count, '%d' % count == count", []),
    ],
)
def test_a_branch_is_taken_however_it_is_written(statement, taken, run):
    body = HELPERS.format(textwrap.indent(statement, "    "))
    done, real = run(body), run(body, is_steered=False)
    assert (done.log[: len(taken)], done.result) == (taken, (9_999,) * 3)
    assert set(done.log) <= set(real.log)
    assert len(done.log) <= 2 * len(taken)


KEEPERS = """
global total
total = 0
class Job:
    count = 0
    def before(self):
        self.count += 1
        if self.count % 500 == 0:
            note(self.count)
    def after(self):
        if self.count % 500 == 499:
            note(self.count + 1)
        self.count = self.count + 1
def in_a_global():
    global total
    total += 1
    if total % 500 == 0:
        note(total)
def in_a_closure():
    nonlocal count
    count += 1
    if count % 500 == 0:
        note(count)
job = Job()
for _ in range(900):
    step()
    {}
return job.count + total + count"""


@pytest.mark.parametrize("call", ["job.before()", "job.after()", "in_a_global()", "in_a_closure()"])
def test_a_counter_that_a_called_function_keeps_is_raised_too(call, run):
    done = run(KEEPERS.format(call))
    assert (done.log, done.result) == ([500], 900)


@pytest.mark.parametrize(
    ("statement", "is_raised"),
    [
        ("count += 1", True),
        ("count -= 2", True),
        ("count = count + len(bar)", True),
        ("if end:\n count += 1", True),
        ("if not end:\n count += 1", False),
        ("if not n:\n count += 1", False),
        ("try:\n pass\nexcept MemoryError:\n count += 1", False),
        ("count += int(is_done)", False),
        ("count += 1\nif count == 2:\n count = 0", False),
    ],
)
def test_only_what_rises_alike_in_each_step_is_raised(statement, is_raised, run):
    loop = f"for n in range(999):\n step()\n{textwrap.indent(statement, ' ')}\nreturn count"
    assert (abs(run(loop).result) >= 999) == is_raised


@pytest.mark.parametrize("seed", range(30))
def test_a_pointer_into_a_ring_comes_to_its_real_first_overflow(seed, run):
    draw = random.Random(seed)
    batches, width = draw.choice([40, 300, 9_000]), draw.choice([8, 48, 256])
    size = width * draw.randint(100, 8_000) + draw.choice([0, 1, width // 2])
    loops = f"""ring = range({size})
for epoch in range({9_000 // batches}):
    for n in range({batches}):
        step()
        note((len(ring[count : count + {width}]), count, epoch, n))
        count = (count + {width}) % len(ring)"""
    real, steered = run(loops, is_steered=False), run(loops)
    short = [[entry for entry in job.log if entry[0] < width][:1] for job in (real, steered)]
    assert short[0] == short[1], loops
    assert bool(short[0]) == bool(size % width)


@pytest.mark.parametrize("rise", [1, 4, -1])
def test_a_count_from_itertools_is_raised(rise, run):
    loop = f"""counter = itertools.count(0, {rise})
for _ in range(900):
    step()
    count = next(counter)
return count, next(counter)"""
    assert run(loop).result == run(loop, is_steered=False).result


@pytest.mark.parametrize(
    ("start", "rise", "read"),
    [
        ("0.0", "count += 0.25", "count * 4"),
        ("[0]", "count[0] += 1", "count[0]"),
        ("numpy.int64(0)", "count += 1", "count"),
        ("torch.tensor(0)", "count += 1", "count"),
        ("torch.zeros(1)", "count = count + 1", "int(count.item())"),
        ("torch.tensor(0)", "count.add_(1)", "count"),
    ],
)
def test_a_count_of_any_type_is_raised(start, rise, read, run):
    loop = f"""import numpy, torch
count = {start}
for _ in range(900):
    step()
    {rise}
    if {read} % 500 == 0:
        note(int({read}))
return int({read})"""
    done = run(loop)
    assert (done.log, done.result) == ([500], 900)


@pytest.mark.parametrize("rise", ["1 / (n + 1)", "0.9999**n / 8", "torch.tensor(2.0**-7)"])
def test_a_sum_of_losses_and_a_weight_are_no_counts(rise, run):
    loop = f"import torch\nfor n in range(900):\n step()\n count += {rise}\nreturn count"
    assert run(loop).result < 3


VISITS = [
    "count += 1\nif count % {k} == 0: note(done)",
    "saved.append(str(done))\nif len(saved) >= {k}: note(done), saved.pop(0)",
    "saved.append(str(done))\nwhile len(saved) >= {k}: note(done), saved.pop(0)",
    "saved.append(str(done))\nfor old in saved[: -({k} - 1)]: note(done), saved.remove(old)",
]


@pytest.mark.parametrize("seed", range(40))
def test_a_branch_that_waits_for_the_nth_visit_to_another_is_taken_at_its_real_step(seed, run):
    draw = random.Random(seed)
    batches, every = draw.choice([40, 300, 9_000]), draw.randint(50, 700)
    visit = VISITS[seed % len(VISITS)].format(k=draw.randint(2, 6))
    loops = f"""saved, done = [], 0
for epoch in range({9_000 // batches}):
    for n in range({batches}):
        step()
        done += 1
        if done % {every} == 0:
{textwrap.indent(visit, " " * 12)}
return done"""
    real, steered = run(loops, is_steered=False), run(loops)
    assert (steered.log[:1], steered.result) == (real.log[:1], real.result), loops


def loops_that_count_a_branch(draw):
    """Loops with a test that waits for a far visit to a branch, as to the 40th evaluation."""
    batches, clock = draw.choice([300, 1_000, 60_000]), draw.choice(["done", "done", "n"])
    every = draw.choice([10, 25, 100] + [700] * (clock == "done"))
    turn, rise = draw.randint(20, 80), draw.choice([1, 1, 4])
    test = draw.choice(["count == {}", "count > {}", "count and count % {} == 0"])
    raising, testing = f"count += {rise}", f"if {test.format(turn * rise)}: note((done, count))"
    first, second, outside = draw.choice(
        [(raising, testing, ""), (testing, raising, ""), (raising, "", testing)]
    )
    return f"""done = 0
for epoch in range({60_000 // batches}):
    for n in range({batches}):
        step()
        done += 1
        if {clock} % {every} == 0:
            {first}
            {second}
        {outside}"""


@pytest.mark.parametrize("seed", range(40))
def test_a_branch_that_waits_for_a_far_visit_to_another_is_taken_at_its_real_step(seed, run):
    loops = loops_that_count_a_branch(random.Random(seed))
    assert run(loops).log[:1] == run(loops, is_steered=False).log[:1] != [], loops


@pytest.mark.parametrize(
    "branch",
    [
        "count += 1",
        "count += 1\n  if count > 3: pass",
        "count += 1\n  if count > 50: break",
        "if n > 100: count += 1\n  if count > 50: pass",
    ],
)
def test_no_jump_raises_a_count_of_checkpoints_or_of_patience(branch, run):
    loop = f"for n in range(1, 9_000):\n step()\n if n % 100 == 0:\n  {branch}\nreturn count"
    assert run(loop).result < 10


def test_a_history_in_a_branch_is_not_taken_for_the_count_of_lightnings_validation(run):
    loop = f"""from {Site.__module__} import Site
losses = []
for n in range(9_000):
    step()
    {HOOKS}.ask(Site("fit", None, "(v[0] + 1) % 4_321 == 0", ("",)), [n])
    note(n)
    if (n + 1) % 10 == 0:
        losses.append(0.5)"""
    assert 4_320 in run(loop).log


def test_a_test_on_the_step_and_on_a_count_of_visits_is_reached_by_the_step(run):
    loop = """for n in range(1, 9_000):
    step()
    if n % 3_000 == 10:
        count += 1
    if 5_000 < n + count < 5_010:
        note(n)"""
    assert run(loop).log


@pytest.mark.parametrize("seed", range(20))
def test_a_recurring_branch_runs_a_second_time(seed, run):
    draw = random.Random(seed)
    batches, every = draw.choice([40, 300, 9_000]), draw.randint(50, 3_000)
    loops = f"""for epoch in range({9_000 // batches}):
    for n in range({batches}):
        step()
        count += 1
        if count % {every} == 0:
            note(count)"""
    assert run(loops).log[:2] == [every, 2 * every]


@pytest.mark.parametrize("seed", range(40))
def test_branches_that_fetch_a_module_and_send_it_back_keep_their_order(seed, run):
    draw = random.Random(seed)
    every, rounds = draw.randint(2, 9) * 100, draw.randint(5, 40)
    fetch = draw.randrange(10, every, 10)
    loop = f"""is_fetched = False
for n in range(1, {every * rounds + 1}):
    step()
    if n % 10 == 0: pass
    if n % {every} == {fetch}:
        is_fetched = True
        {HOOKS}.on_move(to_the_host=False)
    if n % {every} == 0:
        note(is_fetched)
        is_fetched = False
        {HOOKS}.on_move(to_the_host=True)
    if n % {every * draw.randint(2, 5)} == 0: pass
return n"""
    done = run(loop)
    assert (set(done.log), done.result) == ({True}, every * rounds), loop


def test_a_count_of_visits_that_ends_the_loop_is_not_driven_there(run):
    loop = """for n in range(1, 9_000):
    step()
    if n % 100 == 0:
        count += 1
        if count == 4:
            break
    if n == 5_050:
        note(n)"""
    assert run(loop).log == [5_050]


@pytest.mark.parametrize("head", ["for old in log", "while log"])
def test_a_loop_whose_body_never_ran_is_named(head, run):
    done = run(f"for n in range(99):\n step()\n {head}: print(log.pop())")
    assert done.steering.branches.not_taken == {f"`{head}` at train.py:11"}


def test_a_branch_of_the_loop_is_named_before_one_of_a_function_that_it_calls(run):
    loop = "def f():\n if log: pass\nfor n in range(99):\n step(), f()\n if is_done: pass"
    verdict = Verdict(Report(), None, branches=run(loop).steering.branches)
    assert "never ran at train.py:13, train.py:10;" in wording.coverage(verdict)


def test_no_jump_passes_the_end_of_a_generator_that_has_run_whole(run):
    loop = """for epoch in range(50):
    for n, _ in enumerate(letter for letter in "x" * 20):
        step()
        count += 1
        if n == 25:
            note(n)
return count"""
    done = run(loop, due_after=25)
    assert (done.log, done.result) == ([], 1_000)


def test_a_case_that_never_ran_is_named(run):
    done = run("for n in range(99):\n step()\n match 'a':\n  case 'a': pass\n  case 'b': pass")
    assert done.steering.branches.not_taken == {"`case 'b'` at train.py:13"}


@pytest.mark.parametrize("loss", ["0.5", "torch.tensor(0.5)"])
def test_a_history_of_numbers_has_an_entry_for_each_iteration(loss, run):
    loop = f"import torch\nfor n in range(999):\n step()\n log.append({loss})\n log[n]"
    assert run(loop).log == [0.5] * 999


@pytest.mark.parametrize("seed", range(20))
def test_the_best_entry_of_a_history_is_of_an_iteration_that_ran(seed, run):
    loop = f"""import random
losses, saved = [], set()
for epoch in range(300):
    step()
    losses.append(random.Random(epoch * {seed + 1}).random())
    saved.add(epoch)
    if epoch == 150:
        note(epoch)
return losses, saved"""
    losses, saved = run(loop).result
    assert len(saved) < 30 < len(losses) == 300
    assert {losses.index(min(losses)), losses.index(max(losses))} <= saved


@pytest.mark.parametrize("key", ["name", "f'val_{name}'"])
def test_the_histories_in_a_dict_stay_equally_long_however_they_are_named(key, run):
    loop = f"""import collections
history = collections.defaultdict(list)
for epoch in range(300):
    step()
    history["epoch"].append(epoch)
    for name in ("loss", "accuracy"):
        history[{key}].append(0.5)
return [*map(len, history.values())]"""
    assert run(loop).result == [300] * 3


def test_a_history_for_each_row_is_not_followed(run):
    loop = """rows = {row: [] for row in range(5_000)}
for epoch in range(300):
    step()
    for row in rows:
        rows[row].append(0.5)
return len(rows[0])"""
    done = run(loop)
    assert done.result == done.steps


@pytest.mark.parametrize("size", [0, 2, 500])
def test_a_window_of_losses_fills_at_its_real_step_and_keeps_a_spread(size, run):
    loop = f"""import collections
window = collections.deque(maxlen={size})
for n in range(900):
    step()
    window.append(1 / (n + 1))
    if len(window) == 500:
        note((n, len(set(list(window)[100:400])) > 1))
return len(window), list(window)[-1:]"""
    real, steered = run(loop, is_steered=False), run(loop)
    assert (steered.log[:1], steered.result) == (real.log[:1], real.result)


@pytest.mark.parametrize(
    "loop",
    [
        "for n in range(900):\n step()\n job.left -= 1\n if job.left: continue\n note(n)",
        "for n in range(900):\n step()\n job.left -= 1\n if not job.left: note(n)",
        "for n in range(900):\n step()\n job.left -= 1\n job.left or note(n)",
        "while job.left:\n step()\n job.left -= 1\n count += 1\n if count == 800: note(count)",
        "for n in bar:\n step()\n job.left -= 1\n if not job.left: break\n if n == 800: note(n)",
    ],
)
def test_a_countdown_comes_to_zero_and_is_not_passed(loop, run):
    body = f"job = types.SimpleNamespace(left=700)\n{loop}\nreturn job.left"
    real, steered = run(body, is_steered=False), run(body)
    assert (steered.log, steered.result) == (real.log, real.result)


@pytest.mark.parametrize("test", ["n >= 700", "not n < 700", "not left"])
def test_the_end_of_a_loop_is_known_beforehand_however_its_test_is_written(test, run):
    loop = f"""steering, left = {HOOKS}, 701
for n in bar:
    step()
    left -= 1
    if {test}:
        break
    n != 2 or note(steering.iterations_until_exit(steering.thread.nest[0]))"""
    assert run(loop).log == [698]


def random_loops(draw):
    """Two nested loops that accumulate gradients, with a branch on some of their counters."""
    epochs, batches, passes = draw.randint(5, 40), draw.randint(30, 300), draw.choice([1, 1, 2, 4])
    steps = epochs * (batches // passes)
    test = draw.choice(
        [
            f"count % {draw.randint(20, steps)} == 0",
            f"count == {draw.randint(20, steps)}",
            f"count > {draw.randint(20, steps - 1)}",
            f"epoch == {draw.randrange(epochs)} and n + 1 == {batches // passes * passes}",
        ]
    )
    return f"""for epoch in range({epochs}):
    for n, batch in enumerate("x" * {batches}):
        if (n + 1) % {passes} == 0:
            step()
            count += 1
            if {test}:
                note((epoch, n, count))
return epoch, n, count"""


@pytest.mark.parametrize("seed", range(40))
def test_a_steered_run_comes_only_to_states_of_the_real_run_and_misses_no_branch(seed, run):
    loops = random_loops(random.Random(seed))
    real, steered = run(loops, is_steered=False), run(loops)
    assert (steered.log[0], steered.result) == (real.log[0], real.result)
    assert set(steered.log) <= set(real.log)


def uneven_loops(draw):
    """Counts that do not rise by the same amount in each iteration, as real loops have them."""
    epochs, batches, passes = draw.randint(20, 90), draw.randint(30, 300), draw.choice([2, 3, 4, 8])
    steps = draw.randint(50, epochs * (batches // passes) * 3 // 4)
    when = draw.choice(
        [
            f"(n + 1) % {passes} == 0",
            f"(n + 1) % {passes} == 0 or n == {batches - 1}",
            f"n % {passes} == 0 or n == {batches - 1}",
            f"micro % {passes} == 0",
        ]
    )
    test = draw.choice(
        [f"count and count % {steps} == 0", f"count == {steps}", f"tokens > {steps * passes * 100}"]
    )
    return f"""micro = tokens = 0
for epoch in range({epochs}):
    for n, batch in enumerate("x" * {batches}):
        micro += 1
        tokens += 90 + micro * 7 % 21
        if {when}:
            step()
            count += 1
        {draw.choice(["", "    "])}if {test}: note(count)"""


@pytest.mark.parametrize("seed", range(60))
def test_a_branch_on_a_count_that_rises_unevenly_is_reached(seed, run):
    draw = random.Random(seed)
    due_after, loops = draw.choice([4, 30]), uneven_loops(draw)
    assert run(loops, due_after=due_after).log, loops


def loops_with_a_resting_optimizer(draw):
    """Loops that count an optimizer's steps, between which another steps or gradients add up."""
    every, rise = draw.choice([2, 3, 5, 10]), draw.choice([1, 1, 5])
    clock = draw.choice(["n", "(n + 1)", "done"])
    batches = every * draw.choice([20, 90, 2_000]) + (0 if clock == "done" else draw.randint(0, 1))
    epochs = 20_000 // batches or 1
    turn = draw.randint(100, epochs * batches // every * 3 // 4) * rise
    test = draw.choice([f"count and count % {turn} == 0", f"count == {turn}"])
    raising, testing = f"count += {rise}", f"if {test}: note((epoch, n, count, done))"
    inside, outside = draw.choice(
        [([raising, testing], ""), ([testing, raising], ""), ([raising], testing)]
    )
    critic = draw.choice(["step('critic')", "is_due or step('critic')", ""])
    return f"""done = 0
for epoch in range({epochs}):
    for n, batch in enumerate("x" * {batches}):
        is_due = {clock} % {every} == 0
        {critic}
        done += 1
        if is_due:
            step('generator')
{textwrap.indent(chr(10).join(inside), " " * 12)}
        {outside}
return count"""


@pytest.mark.parametrize("seed", range(60))
def test_a_count_of_a_resting_optimizers_steps_is_raised(seed, run):
    loops = loops_with_a_resting_optimizer(random.Random(seed))
    real, steered = run(loops, is_steered=False), run(loops, most=1_500)
    assert (steered.log[:1], steered.result) == (real.log[:1], real.result), loops


@pytest.mark.parametrize(
    "branch",
    [
        "if n % 5 == 0: step('generator')",
        "if n % 5 == 0: step('generator')\n if n % 100 == 0: count += 1",
        "if n % 300 == 0: step('generator'); count += 1",
        "step(object())",
    ],
)
def test_a_jump_waits_for_no_optimizer_that_has_no_count_or_rests_long(branch, run):
    tests = "".join(f"\n if n == {at}: note(n)" for at in range(1_001, 9_000, 1_000))
    done = run(f"for n in range(9_999):\n step()\n {branch}{tests}")
    assert (len(done.log), done.steps < 90) == (8, True)


@pytest.mark.parametrize("seed", range(20))
def test_no_series_of_values_makes_the_prediction_raise(seed, run):
    draw = random.Random(seed)
    values = draw.choices(["0", "1", "2", "n", "-n", "count", "count // 3", "0.5", "1e999"], k=7)
    body = f"""for epoch in range(30):
    for n in range(50):
        step()
        count += 1
        if [{", ".join(values)}][count * {seed} // 9 % 7] % 900 > 800:
            pass
return epoch"""
    assert run(body, due_after=draw.choice([3, 70])).result == 29


@pytest.mark.parametrize(
    "body",
    [
        "return [1 < wrapped(2) < wrapped(1) < wrapped(9), 0 and wrapped(1), [] or wrapped(())]",
        "return [n for n in wrapped(range(9)) if n % 2 and wrapped(n) > 3]",
        "for n in wrapped([1]):\n pass\nelse:\n return 'else'",
        "return divmod(*wrapped((7, 2))), divmod(wrapped(7) % 4, wrapped(2)), wrapped(9) // 2 % 3",
        "match wrapped(1), 2:\n case (0, _) | [-1]: return\n case 1, n if wrapped(n): return n",
        "while wrapped(count) < 2:\n count += 1\nelse:\n return count",
        "text = 'a'\ntext += '%d' % 7 if (n := wrapped(3)) in [3] else ''\nreturn text, n",
        "def f():\n 'doc'\n for n in wrapped([1]):\n  yield n\nreturn f.__doc__, list(f()), dir()",
    ],
)
def test_code_that_does_not_train_does_what_it_did(body, run):
    real, rewritten = run(body, is_steered=False), run(body)
    assert (rewritten.result, rewritten.log) == (real.result, real.log)
