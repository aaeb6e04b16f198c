"""`check --gpu` tells memory that grows without end from memory that a loop lets go of."""

import textwrap

import pytest

import kit

pytestmark = pytest.mark.slow

# Each step makes 32 MiB of results, so a T4 holds those of about 450.
LOOP = """
import collections, random, torch
model = torch.nn.Linear(8, 2**17).cuda()
optimizer, kept = torch.optim.SGD(model.parameters(), 0.1), []
def step(rows=64):
    out = model(torch.ones(rows, 8).cuda())
    out.mean().backward(), optimizer.step(), optimizer.zero_grad()
    return out.detach()
"""
LOOPS = {
    "a window of uneven batches": """
        random.seed(0)
        for _ in range(5000):
            kept = [*kept, step(random.randint(8, 128))][-{}:]
        """,
    "a bounded queue": """
        kept = collections.deque(maxlen={})
        for _ in range(5000):
            kept.append(step())
        """,
    "a list for each epoch": """
        for epoch in range(50):
            kept = []
            for rows in torch.utils.data.DataLoader(range(64 * {}), 64):
                kept.append(step())
        """,
}
TRAINER = """
import torch, transformers
kept = []
class Wide(torch.nn.Linear):
    def forward(self, x):
        kept.append((out := super().forward(x)).detach())
        return {{"loss": out.mean()}}
class Emptying(transformers.TrainerCallback):
    def {event}(self, *args, **kwargs):
        kept.clear()
arguments = transformers.TrainingArguments(
    "out", num_train_epochs=10, logging_steps={log}, save_strategy="no", disable_tqdm=True
)
rows = torch.utils.data.StackDataset(x=torch.ones(8 * {epoch}, 8))
transformers.Trainer(Wide(8, 2**18), arguments, train_dataset=rows, callbacks=[Emptying]).train()
"""


def kinds(done, findings):
    assert done.returncode == bool(findings), done.stderr
    return [finding["kind"] for finding in findings]


@pytest.mark.parametrize("name", kit.first(1, LOOPS))
def test_a_loop_fits_if_it_lets_go_in_time(name, check):
    for size, expected in (20, []), (2000, ["memory"]):
        source = LOOP + textwrap.dedent(LOOPS[name]).format(size)
        assert kinds(*check(source, "--gpu=t4")) == expected


# Each step keeps 8 MiB, so a T4 holds those of about 1,800, which is more than `check` runs.
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("event", "log", "epoch", "expected"),
    [
        ("on_log", 1500, 5000, []),
        ("on_log", 2500, 5000, ["memory"]),
        ("on_epoch_end", 500, 1500, []),
        ("on_epoch_end", 500, 2500, ["memory"]),
        ("on_train_end", 500, 1500, ["memory"]),
    ],
)
def test_a_trainer_fits_if_it_lets_go_in_time(event, log, epoch, expected, check):
    source = TRAINER.format(event=event, log=log, epoch=epoch)
    assert kinds(*check(source, "--gpu=t4")) == expected


@pytest.mark.exhaustive
def test_a_job_that_searches_for_its_batch_size_is_told_where_it_will_end(check):
    source = textwrap.dedent("""
        from accelerate.utils import find_executable_batch_size
        @find_executable_batch_size(starting_batch_size=2**15)
        def train(batch_size):
            for rows in torch.utils.data.DataLoader(range(2**17), batch_size):
                step(len(rows))
        train()
        """)
    done, findings = check(LOOP + source, "--gpu=t4")
    assert (kinds(done, findings), "must go down to" in done.stderr) == ([], True)
