"""A rank may use any GPU, as under NCCL, unless another rank uses the same one."""

import textwrap

import pytest

import kit

pytestmark = pytest.mark.slow
JOB = """
import os
{first}
import torch, torch.distributed as dist
from torch import nn
def train(device, model=None):
    model = nn.parallel.DistributedDataParallel(model or nn.Linear(2, 2).to(device))
    (loss := model(torch.ones(2, device=device)).sum()).backward()
    dist.all_reduce(loss.detach())
def main(rank):
    dist.init_process_group("nccl", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
{body}
if __name__ == "__main__":
    given = os.environ.get("RANK", os.environ.get("SLURM_PROCID"))
    main(int(given)) if given else torch.multiprocessing.spawn(main, nprocs=2)
"""
SPLIT = """
class Split(nn.ModuleList):
    def forward(self, x):
        return self[1](self[0](x).to(2 * rank + 1))
train(2 * rank, Split(nn.Linear(2, 2).to(2 * rank + part) for part in (0, 1)))
"""
BATCH = "#!/bin/bash\n#SBATCH --ntasks-per-node=2 {}\nsrun python train.py\n"


@pytest.fixture
def run(tmp_path):
    def run(command, body, first=""):
        source = JOB.format(first=first, body=textwrap.indent(body, "    "))
        (tmp_path / "train.py").write_text(source)
        (tmp_path / "shared.sh").write_text(BATCH.format("--gres=gpu:2"))
        (tmp_path / "bound.sh").write_text(BATCH.format("--gpus-per-task=1"))
        return kit.check(tmp_path, *command.split(), cwd=tmp_path)

    return run


OWN_VIEW = "os.environ['CUDA_VISIBLE_DEVICES'] = os.environ['LOCAL_RANK']"
SOUND = [
    ("train.py", "train(rank)", ""),
    ("--ranks=2 train.py", "train('cuda')", OWN_VIEW),
    ("--ranks=2 --devices=4 train.py", SPLIT, ""),
    ("--ranks=2 train.py", "torch.cuda.set_device(1 - rank)\ntrain('cuda')", ""),
    ("torchrun --nnodes=2 --nproc-per-node=1 train.py", "train('cuda')", ""),
    ("sbatch bound.sh", "train('cuda')", ""),
]


@pytest.mark.parametrize(("command", "body", "first"), kit.first(1, SOUND))
def test_ranks_on_different_gpus_are_clean(command, body, first, run):
    done, findings = run(command, body, first)
    assert (done.returncode, findings) == (0, []), done.stderr


FAULTY = [
    ("train.py", "train('cuda')", "ranks 0 and 1 both use cuda:0"),
    ("--ranks=2 train.py", "train(rank)\ndist.broadcast_object_list([1])", "set_device"),
    ("--ranks=2 train.py", "train(rank)\ndist.all_reduce(torch.ones(1).cuda())", "rank's device"),
    ("sbatch shared.sh", "train('cuda')", "Duplicate GPU"),
]


@pytest.mark.parametrize(("command", "body", "words"), kit.first(1, FAULTY))
def test_two_ranks_on_one_gpu_are_a_finding(command, body, words, run):
    done, (finding,) = run(command, body)
    assert (done.returncode, finding["kind"]) == (1, "collective"), done.stderr
    assert words in f"{finding['problem']} {finding['fix']}"


FORKED = """
import accelerate, multiprocessing, os, torch
def main(rank=None):
    if rank is not None:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
        store = "file://" + os.path.abspath("store")
        torch.distributed.init_process_group("nccl", store, rank=rank, world_size=2)
    accelerator, model = accelerate.Accelerator(), torch.nn.Linear(2, 2)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    for step in range(100_000):
        accelerator.backward(model(torch.randn(4, 2).cuda()).square().mean())
        optimizer.step(), optimizer.zero_grad()
"""
BY_HAND = """
Process = multiprocessing.get_context("fork").Process
ranks = [Process(target=main, args=(rank,)) for rank in range(2)]
for process in ranks:
    process.start()
for process in ranks:
    process.join()
"""
FROM_A_NOTEBOOK = "accelerate.notebook_launcher(main, num_processes=2)"
FORKS = [(FROM_A_NOTEBOOK, "--gpu=t4", "it fits"), (BY_HAND, "--steps=3", "no other fault")]


@pytest.mark.parametrize(("launch", "flag", "words"), kit.first(1, FORKS))
def test_forked_ranks_are_ranks_of_their_own(launch, flag, words, check):
    done, findings = check(FORKED + launch, flag, "--timeout=90")
    assert (done.returncode, findings, words in done.stdout) == (0, [], True), done.stderr


@pytest.mark.exhaustive
def test_fix_gives_spawned_ranks_seeds_of_their_own(run, tmp_path):
    body = """
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2).to(rank), device_ids=[rank])
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in torch.utils.data.DataLoader(torch.arange(80.0).view(40, 2) / 80, 4, shuffle=True):
            output = model(x)
            (output * torch.ones(2)).sum().backward()
            optimizer.step(), optimizer.zero_grad()
    """
    done, findings = run("--fix train.py", textwrap.dedent(body))
    assert (done.returncode, findings) == (0, []), done.stderr
    assert "output.device" in (tmp_path / "train.py").read_text()


@pytest.mark.exhaustive
def test_a_hang_is_found_though_rank_0_has_taken_the_store_with_it(run):
    body = """
        dist.destroy_process_group()
        dist.init_process_group("nccl", "tcp://127.0.0.1:29577", rank=rank, world_size=2)
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2).to(rank), device_ids=[rank])
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for epoch in range(40):
            for x in torch.utils.data.DataLoader(torch.rand(4_000, 2) + rank, 4):
                model(x).sum().backward()
                optimizer.step(), optimizer.zero_grad()
            if rank == 0 and epoch == 25:
                break
    """
    done, (finding,) = run("train.py", textwrap.dedent(body))
    assert (done.returncode, finding["kind"]) == (1, "hang"), done.stderr


@pytest.mark.slow
def test_a_job_may_choose_its_gpus_until_it_first_uses_one(check):
    done, _ = check("""
        import os, torch
        for visible in ("3", "0,1,2,3", "1"):
            os.environ["CUDA_VISIBLE_DEVICES"] = visible
            print("sees", torch.cuda.device_count())
            if "," in visible:
                torch.ones(1, device="cuda:3") * 2
        """)
    assert (done.returncode, done.stdout.split()[1:6:2]) == (0, ["1", "4", "4"]), done.stderr
