"""`check` judges each stage of a job, and blames a schedule only for what it has seen."""

import pytest

import kit

pytestmark = pytest.mark.slow
START = """
import torch
from torch.optim import lr_scheduler as schedules
model = torch.nn.Linear(4, 1).cuda()
def rows(count):
    return torch.utils.data.DataLoader(torch.randn(count, 4))
def fresh():
    return torch.optim.SGD(model.parameters(), 0.01)
def decay(optimizer, steps):
    return schedules.LambdaLR(optimizer, lambda step: max(1 - step / steps, 0))
def step(optimizer, x, clears=True):
    model(x.cuda()).square().mean().backward()
    optimizer.step()
    if clears:
        optimizer.zero_grad()
"""
# Each job is sound, unless `WRONG` is true.
STAGES = {
    "folds": """
for fold in range(5):
    schedule = decay(optimizer := fresh(), 1_000 if WRONG else 2_000)
    for x in rows(2_000) if fold == 0 or not WRONG else ():
        step(optimizer, x), schedule.step()
""",
    "tasks of several sizes": """
schedule, tasks = decay(optimizer := fresh(), 1_000 if WRONG else 2_200), [2_000, 100, 100]
for size in tasks:
    for x in rows(size):
        step(optimizer, x), schedule.step()
""",
    "a count that ends the loop": """
import itertools
schedule, done = decay(optimizer := fresh(), 5_000 if WRONG else 50_000), 0
batches = itertools.cycle(rows(2_000))
while done < 50_000:
    step(optimizer, next(batches)), schedule.step()
    done += 1
""",
    "a second stage's schedule": """
optimizer = fresh()
for x in rows(2_000):
    step(optimizer, x)
schedule = decay(optimizer := fresh(), 2_000 if WRONG else 20_000)
for epoch in range(10):
    for x in rows(2_000):
        step(optimizer, x), schedule.step()
""",
    "a second stage's values": """
optimizer = fresh()
for x in rows(2_000):
    step(optimizer, x)
optimizer = fresh()
for x in rows(4):
    step(optimizer, x * (torch.inf if WRONG else 1))
""",
    "a source of unknown length": """
import queue
schedule, done, waiting = decay(optimizer := fresh(), 3_000), 0, queue.SimpleQueue()
for x in torch.randn(3_000, 4):
    waiting.put(x)
while not waiting.empty():
    step(optimizer, waiting.get(), clears=not WRONG), schedule.step()
    done += 1
    if done % 10_000 == 0:
        print(done)
""",
    "patience": """
schedule = decay(optimizer := fresh(), 200 if WRONG else 20_000)
for epoch in range(1_000):
    for x in rows(2_000):
        step(optimizer, x), schedule.step()
    if model.weight.abs().sum().item() < 1e-30:
        break
""",
    "a warm-up": """
from transformers import get_linear_schedule_with_warmup
schedule = get_linear_schedule_with_warmup(optimizer := fresh(), 2_000, 20_000)
for epoch in range(10):
    for x in rows(2_000):
        step(optimizer, x)
        WRONG or schedule.step()
    WRONG and schedule.step()
""",
    "restarts": """
schedule = schedules.CosineAnnealingWarmRestarts(optimizer := fresh(), 5)
for epoch in range(20):
    for x in rows(2_000):
        step(optimizer, x)
    getattr(schedule, "get_last_lr" if WRONG else "step")()
""",
    "rates by hand": """
schedule = schedules.StepLR(optimizer := fresh(), 5)
for epoch in range(20):
    optimizer.param_groups[0]["lr"] = 0.01 if WRONG else 0.01 / (1 + epoch)
    for x in rows(2_000):
        step(optimizer, x)
""",
    "a plot of the rates": """
schedule = decay(optimizer := fresh(), 500)
for _ in range(500):
    optimizer.step(), schedule.step()
optimizer = fresh()
for x in rows(2_000):
    step(optimizer, x, clears=not WRONG)
""",
    "a late start": """
optimizer = fresh()
for epoch in range(20):
    for x in rows(2_000):
        loss = model(x.cuda()).square().mean()
        if epoch >= 5 and not WRONG:
            loss.backward()
        optimizer.step(), optimizer.zero_grad()
""",
    "gradients that the job sums": """
optimizer, total = fresh(), 0
for number, x in enumerate(rows(2_000)):
    optimizer.zero_grad()
    model(x.cuda()).square().mean().backward()
    total = 0 if WRONG else total + model.weight.grad.sign()
    if number % 4 == 3:
        WRONG or model.weight.grad.copy_(total)
        optimizer.step()
        total = 0
""",
    "a second try at a load": """
weights = {f"0.{name}": value for name, value in model.state_dict().items()}
model.load_state_dict(weights, strict=False)
WRONG or torch.nn.Sequential(model).load_state_dict(weights)
optimizer = fresh()
for x in rows(2_000):
    step(optimizer, x)
model.load_state_dict(model.state_dict())
""",
    "a second stage": """
optimizer = fresh()
for x in rows(2_000):
    step(optimizer, x)
for epoch in range(20):
    for x in rows(2_000):
        step(optimizer, x, clears=not WRONG)
""",
}
FAULTS = {
    "folds": "reaches rate 0 at step 1,0",
    "tasks of several sizes": "of 2,200",
    "a count that ends the loop": "of 50,000",
    "a second stage's schedule": "of 20,000",
    "a second stage's values": "NaN or infinity is in",
    "a source of unknown length": "never cleared",
    "patience": "of 2,000",
    "a warm-up": "made for 20,000 steps, and ticks only 10 times",
    "restarts": "never stepped",
    "rates by hand": "never stepped",
    "a plot of the rates": "never cleared",
    "a late start": "no backward pass ran",
    "gradients that the job sums": "throws away 3 of every 4",
    "a second try at a load": "loads none",
    "a second stage": "never cleared",
}


def script(name, *, is_wrong):
    return f"WRONG = {is_wrong}{START}{STAGES[name]}"


@pytest.mark.parametrize("name", kit.cases(list(STAGES), in_ci=["restarts", "folds"]))
def test_a_sound_job_is_not_blamed(name, check):
    done, findings = check(script(name, is_wrong=False))
    assert (done.returncode, findings) == (0, []), done.stderr


@pytest.mark.parametrize("name", kit.cases(list(STAGES), in_ci=["a plot of the rates"]))
def test_its_faulty_twin_is(name, check):
    done, findings = check(script(name, is_wrong=True))
    assert [FAULTS[name] in finding["problem"] for finding in findings] == [True], done.stderr


@pytest.mark.exhaustive
def test_a_second_trainer_is_judged_after_the_first_has_jumped(check):
    done, findings = check(
        """
        import kit, torch, transformers
        class Counting(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                if state.global_step == 500:
                    print("halfway")
        kit.trainer(None, callbacks=[Counting()], max_steps=1_000).train()
        second = kit.trainer(None, max_steps=1_000)
        second.optimizer = torch.optim.SGD(kit.llama().cuda().parameters(), 0.1)
        second.train()
        """
    )
    assert "halfway" in done.stdout
    assert ["got a gradient" in finding["problem"] for finding in findings] == [True], done.stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize(("last", "problems"), [(200, []), (800, ["at step 200 of 800"])])
def test_a_trainers_schedule_is_judged_up_to_where_a_callback_ends_the_run(last, problems, check):
    done, findings = check(
        f"""
        import kit, torch, transformers
        class Ending(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                control.should_training_stop = state.global_step >= {last}
        trainer = kit.trainer(None, callbacks=[Ending()], max_steps=5_000)
        trainer.optimizer = optimizer = torch.optim.SGD(trainer.model.parameters(), 0.1)
        trainer.lr_scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, 200)
        trainer.train()
        """
    )
    assert len(findings) == len(problems) == done.returncode, done.stderr
    assert all(words in findings[0]["problem"] for words in problems)
