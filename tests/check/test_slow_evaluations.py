"""An evaluation that would take a CPU minutes is cut, and that costs no verdict."""

import re
import textwrap

import pytest

pytestmark = pytest.mark.slow

# Each call of the model counts as a second's work, and takes none.
JOB = """
import torch
from torch.utils.data import DataLoader

class Model(torch.nn.Linear):
    def forward(self, x):
        torch.zeros(1, device="cuda").expand(2 * 10**8).equal(x)
        return super().forward(x)

model = Model(2, 2).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
data, seen = torch.arange(400.0).view(200, 2) / 400, []

def step():
    model(data.cuda()).square().mean().backward()
    optimizer.step(), optimizer.zero_grad()
"""
NOTE = "is slow on a CPU, so only its first and last iterations run"


@pytest.fixture
def run(check):
    return lambda body, *flags: check(JOB + textwrap.dedent(body), *flags)


def test_a_slow_loop_runs_its_first_and_last_iterations_and_a_quick_one_all(run):
    body = """
        step(), model.eval()
        for t in reversed(range(1000)):
            seen.append(t)
            x = model(data.cuda())
            if t == 0:
                x + data
            if t == 500:
                print("HALFWAY")
        print("SAMPLED", seen)
        print("QUICK", len([model(data.cuda()) for _ in range(50)]))
        print("LOADED", len([model(x.cuda()) for x in DataLoader(data, 25)]))
        print("CUT", len([[model(x.cuda()) for _ in "abc"] for x in DataLoader(data, 4)]) < 10)
    """
    done, findings = run(body)
    assert [(f["source"], f["repaired"]) for f in findings] == [("x + data", True)], done.stderr
    assert "SAMPLED [999, 998, 997, 1, 0]\nQUICK 50\nLOADED 8\nCUT True" in done.stdout
    assert NOTE in done.stderr
    assert re.search(r"a branch never ran at train.py:\d+;", done.stdout)


def test_an_error_that_the_cut_has_caused_is_cleared(run):
    body = """
        model.eval()
        with torch.no_grad():
            results = torch.cat([model(row[None].cuda()).cpu() for row in data])
        print("ROWS", len(results))
        results - data
        model.train(), step()
    """
    done, findings = run(body, "--settle", "1")
    assert (done.returncode, findings) == (0, []), done.stderr
    assert "ROWS 5\nROWS 200\n" in done.stdout


@pytest.mark.exhaustive
def test_loops_that_only_look_like_an_evaluation_run_whole(run):
    body = """
        class Recurrent(torch.nn.Module):
            def forward(self, rows):
                return [model(row) for row in rows]

        model.eval()
        for moment in range(200):
            with torch.no_grad():
                seen.append(model(data.cuda()))
            if moment == 150:
                model.train(), step()
                break
        model.eval()
        attacks = [model(row.cuda().requires_grad_()).sum().backward() for row in data]
        print(len(seen), len(attacks), len(Recurrent()(data.cuda())))
    """
    done, _ = run(body)
    assert ("151 200 200" in done.stdout, NOTE in done.stderr) == (True, False), done.stderr


ON_RANKS = """
import torch.distributed as dist

dist.init_process_group("nccl")
rank = dist.get_rank()
torch.cuda.set_device(rank)

def gathered(results):
    results = torch.cat(results)
    dist.all_gather(parts := [torch.empty_like(results) for _ in range(2)], results)
    return len(torch.cat(parts))
"""


@pytest.fixture
def run_on_ranks(check):
    job = JOB.replace("\nclass Model", f"{ON_RANKS}\nclass Model")
    return lambda body: check(job + textwrap.dedent(body), "--ranks", "2")


def test_ranks_cut_alike_whatever_their_work_and_their_unusual_rows(run_on_ranks):
    body = """
        step(), model.eval()
        def predict(x, meets=False):  # The first rank does three times the work.
            y = [model(x.cuda()) for _ in range(3 - 2 * rank)][0]
            if meets:
                dist.all_reduce(y)
            return y
        rows = [(row, number * rank) for number, row in enumerate(data)]
        with torch.no_grad():
            apart = gathered([predict(x) for x, _ in DataLoader(rows, 1)])
            meeting = gathered([predict(x, True) for x, _ in DataLoader(rows[1:], 1)])
            plain = gathered([predict(row[None]) for row in data])
        print("CUT", max(apart, meeting, plain) < 64)
    """
    done, findings = run_on_ranks(body)
    assert (done.returncode, findings) == (0, []), done.stderr
    assert (done.stdout.count("CUT"), "False" in done.stdout) == (2, False)


@pytest.mark.exhaustive
@pytest.mark.parametrize("batches", ["DataLoader(share, 1)", "share[:, None]"])
def test_shares_that_really_differ_still_hang(run_on_ranks, batches):
    body = f"""
        step(), model.eval()
        share = data[rank:]
        with torch.no_grad():
            gathered([model(x.cuda()) for x in {batches}])
    """
    done, findings = run_on_ranks(body)
    assert [finding["kind"] for finding in findings] == ["hang"], done.stderr
    assert "float32[400]" in findings[0]["problem"]  # as in the real run


@pytest.mark.exhaustive
def test_sizes_that_only_the_cut_has_made_differ_are_cleared(run_on_ranks):
    body = """
        step(), model.eval()
        sizes = [3] * 20 + [1] * 140
        batches = torch.arange(200).split(sizes[::-1] if rank else sizes)
        with torch.no_grad():
            loader = DataLoader(data, batch_sampler=[batch.tolist() for batch in batches])
            print("ROWS", gathered([model(x.cuda()) for x in loader]))
    """
    done, findings = run_on_ranks(body)
    assert (done.returncode, findings) == (0, []), done.stderr
    assert "running again with whole evaluations" in done.stderr
