"""Ranks whose loaders differ in length hang only if the job does not provide for it."""

import random
import textwrap

import pytest

from trainer_plugins._rehearsal.check.job.rows.lockstep import Share, agree_on


@pytest.mark.parametrize("seed", range(30))
def test_ranks_run_the_same_batches_until_a_loader_really_ends(seed):
    rng = random.Random(seed)
    lengths = [rng.choice([40, 40, 41, 50, 90]) for _ in range(3)]
    reach = rng.choice([30, 40, 45, 1000])
    reads = [min(length, reach) for length in lengths]
    shares = [
        Share(rng.sample(range(count), 3), length, count, True, True)
        for length, count in zip(lengths, reads, strict=True)
    ]
    runs = [agree_on(shares, own, 1, may_read_on=True)[1] for own in shares]
    for own, positions in zip(shares, runs, strict=True):
        assert set(own.picks) <= positions <= set(range(own.reads))
        assert {p for p in positions if p < min(reads)} == {p for p in runs[0] if p < min(reads)}
        assert (len(positions) > min(map(len, runs))) == (own.reads > min(reads))
    evened = [agree_on(shares, own, 1, may_read_on=False)[1] for own in shares]
    assert evened == [{p for p in runs[0] if p < min(reads)}] * 3


JOB = """
import itertools, torch, torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

dist.init_process_group("nccl")
torch.cuda.set_device(rank := dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 3).cuda())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
torch.manual_seed(rank)

def loader_of(*lengths):
    rows = 2 * lengths[rank]
    return DataLoader(TensorDataset(torch.randn(rows, 2), torch.randint(3, (rows,))), 2)

def step(x, y):
    torch.nn.functional.cross_entropy(model(x.cuda()), y.cuda()).backward()
    optimizer.step(), optimizer.zero_grad()
"""
STOPS_IN_TIME = """
    for number, batch in enumerate(loader_of(200, 201)):
        if number == 200:
            break
        step(*batch)
"""
SOUND = {
    "islice": "for batch in itertools.islice(loader_of(200, 150), 150): step(*batch)",
    "a loader that ends before the cut": """
        with model.join():
            for batch in loader_of(3, 5): step(*batch)
    """,
    "empty steps": """
        for epoch in range(2):
            for batch in (loader := loader_of(200, 205)): step(*batch)
            for _ in range(205 - len(loader)): step(*batch)
    """,
    "many empty steps": """
        for batch in (loader := loader_of(100, 130)): step(*batch)
        for _ in range(130 - len(loader)): step(*batch)
    """,
    "a generator that one rank feeds": """
        def dealt_out():
            for batch in range(100) if rank else loader_of(100):
                dist.broadcast_object_list(box := [batch])
                yield [part[rank::2] for part in box[0]]
        for number, batch in enumerate(dealt_out()): step(*batch)
    """,
    "stages that send to each other": """
        for batch in range(40) if rank else loader_of(40):
            x = torch.randn(2, 2).cuda()
            (dist.recv if rank else dist.send)(x, 1 - rank)
            model.module(x).sum().backward(), optimizer.step(), optimizer.zero_grad()
    """,
    "an evaluation that only one rank cuts": """
        for batch in loader_of(5, 5): step(*batch)
        with torch.no_grad():
            for x, _ in (loader := loader_of(30, 100)): dist.all_reduce(x.cuda())
            for _ in range(100 - len(loader)): dist.all_reduce(x.cuda())
    """,
}
FAULTY = {
    "one step too many": """
        for number, batch in enumerate(loader_of(200, 210)):
            step(*batch)
            if number == 200:
                break
    """,
    "a break at the cut": """
        for number, batch in enumerate(loader_of(200, 200)):
            step(*batch)
            if (number, rank) == (2, 0):
                break
    """,
    "a later epoch": """
        for lengths in (100, 100), (100, 102):
            for batch in loader_of(*lengths): step(*batch)
    """,
    "many epochs with nothing between them": """
        for _ in range(4000):
            for batch in loader_of(100, 101): step(*batch)
    """,
    "many epochs of a stream": """
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(loader_of(100, 90))  # This inner loader must not be cut.
        loader = DataLoader(Stream(), None)
        for _ in range(10):
            for batch in loader: step(*batch)
    """,
    "an evaluation": """
        for batch in loader_of(5, 5): step(*batch)
        for x, _ in loader_of(65, 64): dist.all_reduce(x.cuda())
    """,
}


@pytest.fixture
def run(check):
    return lambda body: check(f"{JOB}{textwrap.dedent(body)}\ndist.barrier()", "--ranks", "2")


def exhaustive(cases):
    return [
        pytest.param(body, id=name, marks=pytest.mark.exhaustive) for name, body in cases.items()
    ]


@pytest.mark.slow
@pytest.mark.parametrize("body", [pytest.param(STOPS_IN_TIME, id="break"), *exhaustive(SOUND)])
def test_a_job_that_provides_for_it_is_clean(run, body):
    done, findings = run(body)
    assert (done.returncode, findings) == (0, []), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("body", exhaustive(FAULTY))
def test_a_job_that_does_not_hangs(run, body):
    done, findings = run(body)
    assert (done.returncode, {finding["kind"] for finding in findings}) == (1, {"hang"})


@pytest.mark.slow
def test_join_hides_neither_a_late_step_nor_a_row_of_the_longer_loader(run):
    body = """
        loader = loader_of(200, 300)
        loader.dataset.tensors[1][550:551] = 7
        with model.join():
            for number, batch in enumerate(loader):
                step(*batch)
                if number == 150:
                    model.module.bias.detach().numpy()
    """
    done, findings = run(body)
    assert any("numpy()" in finding["source"] for finding in findings), done.stderr
    assert "row 550 of the training set" in [finding["subject"] for finding in findings]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_ranks_that_begin_their_epochs_apart_come_to_a_late_step(run):
    body = """
        loader, steps = loader_of(175, 184), 0
        while steps < 30_000:
            for batch in loader:
                step(*batch)
                steps += 1
                if steps == 25_000:
                    model.module.bias.detach().numpy()
                if steps == 30_000:
                    break
    """
    done, findings = run(body)
    assert [finding["source"] for finding in findings] == ["model.module.bias.detach().numpy()"]
    assert "with the ranks' loaders equally long" in done.stderr


@pytest.mark.slow
def test_a_stream_that_accelerate_deals_out_comes_to_a_late_step(check):
    job = """
        import accelerate, torch

        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(torch.randn(4000, 2))

        accelerator, model = accelerate.Accelerator(), torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loader = torch.utils.data.DataLoader(Stream(), 2)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        for number, x in enumerate(loader):
            accelerator.backward(loss := model(x).square().mean())
            optimizer.step(), optimizer.zero_grad()
            if number == 900:
                loss.detach().numpy()
            if number == 1100:  # The two ranks have 1,000 steps each.
                x.numpy()
    """
    done, findings = check(job, "--ranks", "2")
    assert [finding["source"] for finding in findings] == ["loss.detach().numpy()"], done.stderr


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_pipelines_last_stage_reads_the_rows_of_its_first(run):
    body = """
        rows = [(number, torch.ones(1 + (number == 500 + rank))) for number in range(900)]
        batches = iter(loader := DataLoader(rows))
        optimizer = torch.optim.SGD((stage := torch.nn.Linear(2, 1).cuda()).parameters(), 0.1)
        def read():
            try:
                return next(batches)[0].cuda()
            except StopIteration:
                return None
        for _ in range(len(loader) // 2):
            losses = []
            for _ in range(2):
                if rank:
                    dist.irecv(sent := torch.zeros(1, dtype=torch.long).cuda(), 0).wait()
                    assert sent.item() == (-1 if (number := read()) is None else number.item())
                else:
                    dist.isend(torch.tensor([-1]).cuda() if (x := read()) is None else x, 1).wait()
                losses.append(stage(torch.randn(2, 2).cuda()).square().mean())
            sum(losses).backward(), optimizer.step(), optimizer.zero_grad()
            dist.barrier()
    """
    done, findings = run(body)
    assert (done.returncode, findings) == (0, []), done.stderr
    assert "not evaluated" in done.stdout
    assert "running again" not in done.stdout + done.stderr
