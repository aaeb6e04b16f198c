"""The tests of learning on loops that are no trainer's, as `check` runs them."""

import contextlib
import random

import pytest
import torch
import transformers
from torch import nn

from trainer_plugins._core.findings.site import Site
from trainer_plugins._core.patching import Patches
from trainer_plugins._sanity.rules.files import Files
from trainer_plugins._sanity.rules.monitor import Monitor
from trainer_plugins._sanity.rules.rule import Context
from trainer_plugins._sanity.rules.schedule import Schedule, watch_scheduler
from trainer_plugins._sanity.rules.values import fingerprints


class Job(Context):
    may_call_the_job = True

    def __init__(self):
        torch.manual_seed(0)
        self.model, self.problems, self.monitor = nn.Linear(3, 1), [], Monitor(self, "test")
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        self.monitor.run.models.add(self.model)
        self.monitor.stays = (Schedule,)

    def planned_steps(self):
        return 100

    def report(self, finding):
        self.problems.append(finding.problem)

    @contextlib.contextmanager
    def watched(self):
        with Patches() as patches:
            self.monitor.watch_passes(patches)
            self.monitor.watch_updates(patches)
            yield
        self.monitor.finish()

    def play(self, moves, times=4):
        """b: a batch's backward pass. f: a forward pass alone. s: a step.

        z, Z: clearing to None, and to zeros. d: a decay of the gradients.
        """
        with self.watched():
            for move in moves * times:
                if move == "b":
                    self.monitor.on_batch(batch := torch.randn(2, 3), None)
                    self.model(batch).square().mean().backward()
                elif move == "f":
                    self.monitor.after_call(self.model, (), {})
                elif move == "d":
                    self.model.bias.grad.mul_(0.9)
                elif move == "s":
                    self.optimizer.step()
                else:
                    self.optimizer.zero_grad(set_to_none=move == "z")
        return " ".join(self.problems)


@pytest.mark.parametrize(
    ("moves", "words"),
    [
        ("bzs", "between backward() and step()"),
        ("bZs", "between backward() and step()"),
        ("zbzbzbs", "throws away 2 of every 3 batches"),
        ("bs", "never cleared"),
        ("fsz", "no backward pass ran"),
    ],
)
def test_a_wrong_order(moves, words):
    assert words in Job().play(moves)


@pytest.mark.parametrize("seed", range(20))
def test_any_order_that_uses_each_gradient_once_is_sound(seed):
    draw = random.Random(seed)
    steps = ("b" * draw.randint(1, 3) + "s" + draw.choice(["z", "Z", "zz"]) for _ in range(3))
    assert Job().play(draw.choice(["", "z"]) + "".join(steps), times=2) == ""


@pytest.mark.parametrize("moves", ["s", "bsd"])
def test_a_job_may_step_for_its_schedule_alone_or_decay_its_gradients(moves):
    assert Job().play(moves) == ""


def test_gradients_may_be_cleared_by_hand():
    with (job := Job()).watched():
        for _ in range(4):
            job.model(torch.randn(3)).backward()
            job.optimizer.step()
            for parameter in job.model.parameters():
                parameter.grad.data.zero_()
    assert job.problems == []


def test_a_gan_is_sound():
    job, critic = Job(), nn.Linear(1, 1)
    second = torch.optim.SGD(critic.parameters(), 0.1)
    with job.watched():
        for _ in range(4):
            for optimizer, sign in ((second, 1), (job.optimizer, -1)):
                optimizer.zero_grad()
                (sign * critic(job.model(torch.randn(3)))).backward()
                optimizer.step()
    assert job.problems == []


def test_master_weights_are_sound():
    job = Job()
    masters = [p.detach().clone().requires_grad_() for p in job.model.parameters()]
    optimizer = torch.optim.SGD(masters, 0.1)
    with job.watched():
        for _ in range(4):
            job.model(torch.randn(3)).backward()
            for master, weight in zip(masters, job.model.parameters(), strict=True):
                master.grad = weight.grad.clone()
            job.model.zero_grad()
            optimizer.step()
    assert job.problems == []


@pytest.mark.parametrize(
    ("length", "ticks", "words"),
    [(100, 1, None), (400, 4, None), (100, 4, "at step 25 of 100: it ticks 4 times a step, and")],
)
def test_a_schedule_that_ticks_several_times_a_step(length, ticks, words):
    job = Job()
    schedule = transformers.get_linear_schedule_with_warmup(job.optimizer, 10, length)
    job.monitor[Schedule].known.append(watch_scheduler(schedule, Site.of_caller()))
    job.optimizer.register_step_post_hook(lambda *_: [schedule.step() for _ in range(ticks)])
    problems = job.play("bsz", times=100)
    assert words in problems if words else problems == ""


def stateful():
    """A schedule's function that keeps state: its rate is 0 once it has been called ten times."""
    calls = []
    return lambda step: calls.append(step) or float(len(calls) < 10)


@pytest.mark.parametrize(
    ("factors", "is_found"),
    [
        ([lambda step: float(step < 50)] * 2, True),
        ([lambda step: float(step < 50), lambda step: 1.0], False),
        ([stateful(), stateful()], False),
    ],
)
def test_a_schedule_is_over_only_if_every_groups_is(factors, is_found):
    job = Job()
    job.optimizer = torch.optim.SGD([{"params": p} for p in job.model.parameters()], 0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(job.optimizer, factors)
    job.monitor[Schedule].known.append(watch_scheduler(schedule, Site.of_caller()))
    with job.watched():
        for _ in range(100):
            job.model(torch.ones(3)).backward()
            job.optimizer.step(), job.optimizer.zero_grad(), schedule.step()
    assert ["reaches rate 0" in problem for problem in job.problems] == [True] * is_found


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64])
@pytest.mark.parametrize("seed", range(5))
def test_a_fingerprint_shows_a_change_of_any_one_element(dtype, seed):
    draw = random.Random(seed)
    weight = torch.randn(draw.randint(1, 90), 70, generator=torch.manual_seed(seed)).to(dtype).T
    before = fingerprints([weight])
    assert [*fingerprints([weight.clone()]).values()] == [*before.values()]
    weight[draw.randrange(70), draw.randrange(weight.shape[1])] *= 1.01
    assert fingerprints([weight]) != before


@pytest.mark.parametrize(
    ("prefixes", "words"),
    [
        (["_orig_mod."], "start with '_orig_mod.'"),
        (["module._orig_mod."], "start with 'module._orig_mod.'"),
        (["module.", ""], None),  # the script has tried again
        ([""], None),
    ],
)
def test_a_checkpoint_that_loads_nothing(prefixes, words):
    job = Job()
    for prefix in prefixes:
        weights = {prefix + name: value for name, value in job.model.state_dict().items()}
        missing, unexpected = job.model.load_state_dict(weights, strict=False)
        job.monitor[Files].on_load(job.model, unexpected, missing)
    job.monitor[Files].judge_loads()
    assert words in job.problems[0] if words else job.problems == []
