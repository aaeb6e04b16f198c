"""A loop's counts rise by a whole cut pass, however the loop reads its loader."""

import ast
import random
import subprocess
import sys
import textwrap

import pytest

SCRIPT = """
import asyncio, itertools, queue, sys, threading, torch
from torch.utils.data import DataLoader
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Linear(2, 1).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows): self.rows = rows
    def __iter__(self): return iter(self.rows)
a, b = (DataLoader({kind}(torch.ones(rows, 2)), 2) for rows in {rows})
steps = 0
def step(x):
    global steps
    model(x.to(device)).square().mean().backward()
    optimizer.step(), optimizer.zero_grad()
    steps += 1
    if steps % {period} == 0:
        print("@", (epoch, steps))
def in_threes(loader):
    batches = iter(loader)
    while three := list(itertools.islice(batches, 3)):
        yield torch.cat(three)
def buffered(loader):
    held = []
    for x in loader:
        held.append(x)
        if len(held) > 4:
            yield held.pop(0)
    yield from held
def shards():
    for loader in (a, b, a):
        yield from loader
def training():
    for x in a:
        yield step(x)
class Prefetcher:
    def __init__(self, loader):
        self.batches = iter(loader)
        self.ready = next(self.batches, None)
    def take(self):
        x, self.ready = self.ready, next(self.batches, None)
        return x
def from_a_thread():
    ready = queue.Queue(3)
    threading.Thread(target=lambda: [*map(ready.put, a), ready.put(None)], daemon=True).start()
    while (x := ready.get()) is not None:
        yield x
async def arriving():
    for x in a:
        yield x
async def train():
    async for x in arriving():
        step(x)
        await asyncio.sleep(0)
for epoch in range(3):
{loop}
print("@", (epoch, steps))
"""
LOOPS = {
    "chain": "for x in itertools.chain(a, b): step(x)",
    "prefetcher": "p = Prefetcher(a)\nx = p.take()\nwhile x is not None:\n step(x)\n x = p.take()",
    "shards": "for x in shards(): step(x)",
    "joined batches": "for x in in_threes(a): step(x)",
    "buffer": "for x in buffered(a): step(x)",
    "generator that trains": "for _ in training(): sys.stdout.flush()",
    "named zip": "pairs = enumerate(zip(a, b))\nfor n, (x, y) in pairs: step(x)",
    "while": "batches = iter(a)\nwhile (x := next(batches, None)) is not None: step(x)",
    "thread": "for x in from_a_thread(): step(x)",
    "thread, while": "it = from_a_thread()\nwhile (x := next(it, None)) is not None: step(x)",
    "sum": "sum(step(x) or 0 for x in a)",
    "coroutine": "asyncio.run(train())",
}


def states_in(output):
    return [ast.literal_eval(line[2:]) for line in output.splitlines() if line.startswith("@ ")]


def cases():
    for name in LOOPS:
        for kind in ("", "Stream"):
            is_quick = name in ("chain", "prefetcher") and not kind
            marks = [] if is_quick else [pytest.mark.exhaustive]
            yield pytest.param(name, kind, marks=marks)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), list(cases()))
def test_a_cut_run_comes_to_the_states_of_the_real_one(name, kind, check, tmp_path):
    draw = random.Random(name + kind)
    rows, loop = (draw.randint(1800, 2400), draw.randint(1400, 2400)), LOOPS[name]
    period = draw.randint(500, 800) * (1 if name == "joined batches" else 2)
    source = SCRIPT.format(kind=kind, rows=rows, period=period, loop=textwrap.indent(loop, " "))
    done, findings = check(source, "--steps=3")
    real = subprocess.check_output([sys.executable, tmp_path / "train.py"], text=True)
    real, cut = states_in(real), states_in(done.stdout + done.stderr)
    assert (done.returncode, findings) == (0, []), done.stderr
    assert (cut[0], cut[-1]) == (real[0], real[-1])
    assert set(cut) <= set(real)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_loop_goes_on_with_its_long_loader_once_a_cycled_one_has_ended(check):
    loop = " for x, y in zip(itertools.cycle(a), b): step(x)"
    done, _ = check(SCRIPT.format(kind="", rows=(20, 10_000), period=4321, loop=loop))
    cut = states_in(done.stdout + done.stderr)
    assert (cut[0], cut[-1]) == ((0, 4321), (2, 15_000))


def test_a_data_set_is_freed_once_its_loop_has_another(check):
    done, _ = check("""
        import gc, torch, weakref
        model = torch.nn.Linear(2, 1).cuda()
        optimizer, made = torch.optim.SGD(model.parameters(), 0.01), []
        gc.disable()
        for epoch in range(3):
            rows = torch.utils.data.TensorDataset(torch.ones(4000, 2))
            made.append(weakref.ref(rows))
            for (x,) in torch.utils.data.DataLoader(rows, 2):
                model(x.cuda()).square().mean().backward()
                optimizer.step(), optimizer.zero_grad()
        print("alive", [rows() is not None for rows in made[1:]])  # The rules keep the first.
        """)
    assert "alive [False, True]" in done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.exhaustive
def test_no_loop_is_ended_while_another_task_waits_for_it(check):
    done, findings = check(
        """
        import asyncio, torch
        model = torch.nn.Linear(2, 1).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        async def produce(queue):
            for _ in range(10**6):
                await queue.put(torch.ones(2, 2))
        async def consume(queue):
            for _ in range(10**6):
                model((await queue.get()).cuda()).square().mean().backward()
                optimizer.step(), optimizer.zero_grad()
        async def main():
            queue = asyncio.Queue(2)
            await asyncio.gather(produce(queue), consume(queue))
        asyncio.run(main())
        """,
        "--timeout=100",
    )
    assert (done.returncode, findings) == (0, []), done.stderr
    assert "nothing after the endless loop" in done.stdout


@pytest.mark.slow
@pytest.mark.exhaustive
def test_later_steps_start_no_worker_and_get_an_unchanged_batch(check):
    done, findings = check(
        """
        import torch
        model = torch.nn.Embedding(2, 1).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        def collate(rows):
            return torch.tensor(rows), torch.eye(2).to_sparse_csr()
        def announce(worker):
            print("a worker starts", flush=True)
        options = dict(collate_fn=collate, num_workers=1, worker_init_fn=announce, pin_memory=True)
        for step, (ids, _) in enumerate(torch.utils.data.DataLoader([1, 2] * 900, 2, **options)):
            ids -= 1
            model(ids.cuda()).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
            if step in (300, 600):
                print("at step", step)
        """,
        "--steps=3",
    )
    output = done.stdout + done.stderr
    assert (done.returncode, findings, "at step 300" in output) == (0, [], True), output
    assert output.count("a worker starts") == 3  # the job's, the survey's and the last batch's


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_evaluation_in_data_parallels_threads_leaves_later_epochs_short(check):
    done, findings = check(
        """
        import torch
        model = torch.nn.DataParallel(torch.nn.Linear(2, 1).cuda())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        loader = torch.utils.data.DataLoader(torch.ones(20_000, 2), 4)
        for epoch in range(2):
            for x in loader:
                model.train()(x.cuda()).square().mean().backward()
                optimizer.step(), optimizer.zero_grad()
                with torch.no_grad():
                    model.eval()(x.cuda())
        """,
        "--steps=3",
        "--timeout=40",
    )
    assert (done.returncode, findings) == (0, []), done.stderr
    assert "NCCL" not in done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_daemon_that_feeds_for_ever_fills_no_memory_and_aborts_no_exit(check):
    done, findings = check(
        """
        import queue, threading, torch
        model, batches = torch.nn.Linear(2, 1).cuda(), queue.Queue(2)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        loader = torch.utils.data.DataLoader(torch.ones(2_000, 2), 4)
        def feed():
            while True:
                for x in loader:
                    batches.put((x, torch.ones(300, 300).cumsum(0).sum()))
        threading.Thread(target=feed, daemon=True).start()
        for _ in range(50_000):
            model(batches.get()[0].cuda()).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
            assert batches.qsize() <= 3
        """,
        "--steps=3",
    )
    assert (done.returncode, findings) == (0, []), done.stderr


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_worker_that_is_terminated_has_told_what_it_covered(check):
    done, _ = check("""
        import multiprocessing, os, signal, torch
        def work():
            model = torch.nn.Linear(2, 1).cuda()
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            for _ in range(10):
                model(torch.ones(2).cuda()).backward(), optimizer.step(), optimizer.zero_grad()
                if os.path.exists("stop"):
                    break
            os.kill(os.getpid(), signal.SIGTERM)  # A pool does this to a worker that is done.
        if __name__ == "__main__":
            (worker := multiprocessing.get_context("spawn").Process(target=work)).start()
            worker.join()
        """)
    assert (done.returncode, "a branch never ran at train.py:7" in done.stdout) == (0, True)
