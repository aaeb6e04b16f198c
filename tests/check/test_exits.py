"""A loop is taken to end where the real one does, so it gets each row before that and no other."""

import math

import pytest

import kit
from trainer_plugins._rehearsal.check.job.later.rewriting import HOOKS

LOOP = f"""steering = {HOOKS}
class Job:
    is_over = False
    def __call__(self, n): return n >= 700
    @property
    def has_ended(self): return count >= 700
    def update(self, n):
        if n >= 700:
            self.is_over = True
def done(n):
    if n >= 700:
        return True
def goes_on(n): return n < 700
def rate(n):
    if n > 300:
        return 0.1
    return 1
def is_due(n): return n % 300 == 299
def leave(n):
    if n >= 700:
        exit()
job, stop = Job(), False
for n in range(700):
    step()
    count = n
    {{}}
    n != 2 or note(n + steering.iterations_until_exit(steering.thread.nest[0]))"""


@pytest.mark.parametrize(
    "code",
    [
        "if done(n): break",
        "if job(n): return",
        "if job.has_ended: break",
        "if not goes_on(n): break",
        "stop = stop or n >= 700\nif stop: break",
        "stop = done(n)\nif stop: break",
        "job.update(n)\nif job.is_over: break",
        "if n < 700: pass\nelse: break",
        "if rate(n) and n >= 700: break",
        "leave(n)",
    ],
)
def test_an_answer_is_followed_to_the_end_of_the_loop(code, run):
    assert run(LOOP.format(code.replace("\n", "\n    "))).log == [700]


@pytest.mark.parametrize(
    "code",
    [
        "rate(n)",
        "rate(n)\nif stop: break",
        "if is_due(n) and stop: break",
        "if done(n): count = 0",
        "job.update(n)\nif stop: break",
        "for first in (300, 0):\n    if n >= first: break",
    ],
)
def test_an_answer_that_ends_something_else_does_not_end_the_loop(code, run):
    assert run(LOOP.format(code.replace("\n", "\n    "))).log == [math.inf]


@pytest.mark.parametrize(
    ("loop", "length"),
    [
        ("pairs = enumerate(zip(long, short))\nfor pair in pairs:", 500),
        ("some = itertools.islice(long, 600)\nfor pair in enumerate(some):", 600),
        ("pairs = zip(long, itertools.cycle(short))\nfor pair in pairs:", 900),
        ("pairs = zip(long, short)\nnext(pairs)\nfor pair in pairs:", math.inf),
    ],
)
def test_an_iterator_with_a_name_is_as_long_as_its_sources(loop, length, run):
    body = f"""long, short = range(900), range(500)
{loop}
    step()
    return {HOOKS}.thread.nest[0].length"""
    assert run(body).result == length


JOB = """
import torch
from torch.utils.data import DataLoader
model = torch.nn.Embedding(2, 1).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
def step(ids):
    model(ids.cuda()).sum().backward()
    optimizer.step(), optimizer.zero_grad()
def rate(n):
    if n > 100:
        return 0.001
    return 0.01
loader = DataLoader([0] * 1000 + [2] + [0] * 999, 2)
{}
"""
READERS = {
    "an evaluation": """step(torch.tensor([0]))
seen = 0
with torch.no_grad():
    for ids in loader:
        seen += len(model.eval()(ids.cuda()))
        if seen >= 2 * {batches}:
            break""",
    "a schedule": """for n, ids in enumerate(loader):
    optimizer.param_groups[0]["lr"] = rate(n)
    step(ids)
    is_last = n + 1 == {batches}
    if is_last:
        break""",
    "a zip": """pairs = zip(loader, DataLoader([0] * {batches}))
for ids, _ in pairs:
    step(ids)""",
}


@pytest.mark.slow
@pytest.mark.parametrize("reader", kit.cases(READERS, in_ci=["an evaluation"]))
def test_a_bad_row_is_blamed_only_if_the_loop_comes_to_it(reader, check):
    done, findings = check(JOB.format(READERS[reader].format(batches=490)))
    assert (done.returncode, findings) == (0, []), done.stdout
    done, _ = check(JOB.format(READERS[reader].format(batches=510)))
    assert (done.returncode, "row 1000 of" in done.stdout) == (1, True), done.stdout
