"""Each kind of fault that hides on a CPU is a finding."""

import json
import textwrap

import pytest

import kit

slow = pytest.mark.slow
PROLOGUE = """\
import contextlib, torch, torch.nn.functional as F
x, ids = torch.rand(2, 4).cuda(), torch.tensor([1, 7]).cuda()
half = torch.nn.Linear(4, 1).cuda().half()
def unscale(dtype=torch.float16):
    scaler, optimizer = torch.amp.GradScaler(), torch.optim.SGD(half.to(dtype).parameters())
    scaler.scale(half(x.to(dtype)).sum()).backward()
    return scaler, optimizer
def under(context, function):
    with context: function()
"""
# A faulty line, its kind, and words that its finding holds.
FAULTS = [
    ("x.long() @ x.long().T", "dtype", "no kernel"),
    ("F.layer_norm(x.bfloat16(), (4,), x[0])", "dtype", "BFloat16"),
    ("half(x)", "dtype", "autocast"),
    ("under(torch.autocast('cuda'), lambda: F.binary_cross_entropy(x, x))", "dtype", "with_logits"),
    ("(lambda scaler, optimizer: scaler.step(optimizer))(*unscale())", "dtype", "float32"),
    ("(lambda s, optimizer: s.step(optimizer))(*unscale(torch.bfloat16))", "dtype", "Use bf16"),
    ("x.half().masked_fill(x > 0, -1e9)", "dtype", "finfo"),
    ("x.bfloat16().cpu().numpy()", "dtype", ".float()"),
    ("F.embedding(ids, x)", "index", "index 7 is outside 0 to 1"),
    ("F.cross_entropy(x, -ids.clamp(max=1))", "index", "-100"),
    ("x.gather(1, ids[:, None])", "index", "index 7 is outside 0 to 3"),
    ("x[ids]", "index", "resize_token_embeddings"),
    ("x.to('cuda:5')", "setup", "--devices"),
    (
        "under(torch.device('cuda'), lambda: list(torch.utils.data.RandomSampler([1])))",
        "setup",
        "sampler",
    ),
    (
        "list(torch.utils.data.RandomSampler([1], generator=torch.Generator('cuda')))",
        "generator",
        "make the generator",
    ),
    ("x.clamp(min=torch.tensor(0.5))", "operation", "min"),
    ("x.device == torch.device('cuda', 0) and x + x.cpu()", "operation", "different devices"),
    ("torch.LongTensor(ids)", "operation", ".long()"),
]
OWN_ERRORS = ["x[5]", "x @ x", "x.cpu() @ x.cpu().T.double()", "x.sum(3)", "x.cpu()[ids.cpu()]"]


def test_each_fault_is_a_finding_even_if_swallowed_and_no_other_error_is(check):
    lines = [*(line for line, _, _ in FAULTS), *OWN_ERRORS]
    done, findings = check(
        PROLOGUE + "".join(f"with contextlib.suppress(Exception): {x}\n" for x in lines)
    )
    first = PROLOGUE.count("\n") + 1
    assert done.returncode == 1, done.stderr
    assert [(f["line"], f["kind"]) for f in findings] == [
        (n, f[1]) for n, f in enumerate(FAULTS, first)
    ]
    for finding, (_, _, words) in zip(findings, FAULTS, strict=True):
        assert words in f"{finding['problem']} {finding['fix']}"


DDP = """
import torch, torch.distributed as dist
from torch.utils.checkpoint import checkpoint
dist.init_process_group("nccl")
torch.cuda.set_device(rank := dist.get_rank())
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    def forward(self, x, replays):
        return checkpoint(self.used, x, use_reentrant=True) if replays else self.used(x)
def train(replays=False, **options):
    model = torch.nn.parallel.DistributedDataParallel(Net().cuda(), **options)
    for _ in range(2):
        model.zero_grad()
        model(torch.full((2,), rank + 1.0).cuda().requires_grad_(), replays).sum().backward()
    assert model.module.spare.weight.grad is None
    assert model.module.used.weight.grad.tolist() == [[1.5, 1.5]] * 2
"""


@slow
def test_a_checkpoint_that_torch_will_not_load_needs_no_rerun(check):
    done, (finding,) = check("""
        import numpy, torch
        model = torch.nn.Linear(2, 2).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(10**7):
            model(torch.ones(2).cuda()).sum().backward(), optimizer.step(), optimizer.zero_grad()
        torch.save(model.state_dict(), "weights.pt"), torch.load("weights.pt")
        torch.save({"best": numpy.float32(1)}, "best.pt")
        torch.load("best.pt")
        """)
    assert (done.returncode, finding["kind"], finding["line"]) == (1, "setup", 8)
    assert "numpy" in finding["problem"]


@slow
@pytest.mark.exhaustive
def test_ddp_names_the_parameters_that_were_frozen_after_it_was_built(check):
    frozen = "model.zero_grad(), model.module.used.bias.requires_grad_(False)"
    _, (finding,) = check(DDP.replace("model.zero_grad()", frozen) + "train()", "--ranks=2")
    assert finding["subject"] == "parameter used.bias, spare.weight, spare.bias"


@slow
def test_ddp_behaves_as_ddp(check):
    done, findings = check(
        DDP
        + "train(find_unused_parameters=True), train(True, static_graph=True)\n"
        + "try: train()\nexcept RuntimeError: pass\n"
        + "try: dist.all_reduce(torch.ones(2, 2).cuda()[:, 0])\nexcept ValueError: pass\n"
        + "train(True, find_unused_parameters=True)",
        "--ranks=2",
    )
    problems = " ".join(f"{finding['problem']} {finding['fix']}" for finding in findings)
    assert (done.returncode, [f["kind"] for f in findings]) == (1, ["ddp", "collective", "ddp"]), (
        done.stderr
    )
    assert findings[0]["subject"] == "parameter spare.weight, spare.bias"
    for words in ("spare.weight, spare.bias", "use_reentrant=False", "contiguous"):
        assert words in problems


@slow
@pytest.mark.parametrize(
    ("last_line", "words"),
    kit.first(
        1,
        [
            ("dist.all_reduce(x) if rank else dist.broadcast(x, 0)", "rank 1 is in all_reduce"),
            ("dist.all_reduce(x[: rank + 1])", "float32[2]"),
            ("rank or dist.barrier()", "has finished"),
            ("dist.recv(x, 1 - rank)", "rank 1 is in recv() at train.py:4"),
            ("dist.irecv(x, 1 - rank).wait()", "rank 1 is in wait() at train.py:4"),
        ],
    ),
)
def test_a_hang_is_found_at_once(last_line, words, check):
    done, (finding,) = check(
        "import torch, torch.distributed as dist\ndist.init_process_group('nccl')\n"
        f"x = torch.ones(2, device=(rank := dist.get_rank()))\n{last_line}",
        *("--ranks=2", "--timeout=60"),
    )
    assert (done.returncode, finding["kind"], finding["line"]) == (1, "hang", 4), done.stderr
    assert words in finding["problem"]


@slow
def test_data_parallel_has_real_replicas(check):
    done, findings = check(
        """
        import kit, torch, transformers
        def train(cls):
            model = kit.llama()
            model.model.norm = kit.Scaled(model.model.norm)
            model.model.norm.scale = model.model.norm.scale.cuda()
            args = kit.arguments(None)
            args._n_gpu = 2
            cls(model, args, kit.collate, kit.examples()).train()
        train(transformers.Trainer)
        train(kit.with_loss(lambda trainer, model, inputs: model.config))
        """,
        "--devices=2",
    )
    assert [f["kind"] for f in findings] == ["operation", "setup"], done.stderr
    assert ("register_buffer" in findings[0]["fix"], findings[1]["line"]) == (True, 10)


def test_annotations_keep_the_users_text_as_text_and_a_comment_accepts_a_finding(tmp_path):
    source = """
        import torch
        x = torch.ones(2).cuda()
        x + x.cpu()  # trainer-plugins: ignore
        x * x.cpu(), "100%0A::error # trainer-plugins: ignore"
    """
    (tmp_path / "a,b:c.py").write_text(textwrap.dedent(source))
    done, findings = kit.check(
        tmp_path, "--format=github", "a,b:c.py", cwd=tmp_path, GITHUB_WORKSPACE="."
    )
    error, summary = done.stdout.splitlines()
    assert (done.returncode, kit.lines(findings)) == (1, [5])
    assert error.startswith("::error file=a%2Cb%3Ac.py,line=5,title=trainer-plugins%3A operation::")
    assert ("100%250A::error" in error, summary.startswith("::notice")) == (True, True)
    stored = json.loads((tmp_path / "found.json").read_text())
    assert (stored["status"], stored["notes"]) == ("found", ["1 finding ignored by a comment"])


@slow
def test_a_fault_under_a_framework_that_prints_the_error_and_exits(check, tmp_path):
    (library := tmp_path / "site-packages").mkdir()
    (library / "framework.py").write_text(
        "def run(main):\n    try: main()\n    except Exception: raise SystemExit(1)"
    )
    done, findings = check(
        """
        import sys, torch
        sys.path.append("site-packages")
        import framework
        framework.run(lambda: torch.ones(2, 2).long().cuda().matrix_power(2))
        """
    )
    assert (done.returncode, kit.lines(findings)) == (1, [4]), done.stderr


@slow
def test_under_fsdp_a_model_built_on_meta_trains_and_a_skipped_module_is_named(check):
    done, findings = check(
        """
        import torch, torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("nccl")
        torch.cuda.set_device(rank := dist.get_rank())
        with torch.device("meta"):
            layers = [fully_shard(torch.nn.Linear(4, width)) for width in (4, 8)]
        for layer in layers:
            layer.to_empty(device="cuda").reset_parameters()
            layer(torch.ones(4).cuda()).sum().backward()
        layers[rank](torch.ones(4).cuda())
        """,
        "--ranks=2",
    )
    assert [(f["kind"], f["line"]) for f in findings] == [("hang", 10)], done.stderr
    assert "must run the same modules" in findings[0]["fix"]


@slow
@pytest.mark.exhaustive
def test_a_sharded_save_on_one_rank_is_a_hang(check):
    done, findings = check(
        """
        import accelerate, torch
        plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=1)
        accelerator = accelerate.Accelerator(fsdp_plugin=plugin)
        accelerator.prepare(torch.nn.Linear(2, 2))
        accelerator.save_state("a"), accelerator.wait_for_everyone(), accelerator.load_state("a")
        if accelerator.is_main_process: accelerator.save_state("one")
        accelerator.wait_for_everyone()
        """,
        "--ranks=2",
    )
    assert (done.returncode, sorted(kit.lines(findings))) == (1, [6, 7]), done.stderr
