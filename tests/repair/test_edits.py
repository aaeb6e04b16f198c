"""The edit behind a fix is valid where it stands, ends the finding and keeps the numbers."""

import itertools
import json
import random
import runpy

import pytest
import torch

import kit
from trainer_plugins._rehearsal.check.command.source_files import edited

PROLOGUE = """\
import numpy as np, torch, torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
x, h, p = torch.rand(3).to(place), torch.rand(3) + 1, nn.Parameter(torch.rand(3).to(place))
ids, calls = torch.tensor([2, 0, 0]).to(place), []
def once(value):
    calls.append(1)
    return value
del place
"""
OPERATIONS = [
    *(f"{{}} {sign} {{}}" for sign in ("+", "-", "*", "/", "//", "%", "**", "@", "<", ">=", "==")),
    *("torch.maximum({}, other={})", "({}).sin().mul({})", "torch.stack([{}, {}])"),
    *("F.mse_loss({}, {})", "nn.L1Loss()({}, {})", "torch.einsum('i,i', {}, {})"),
]
OPERANDS = [
    ("x", "h"),
    ("h", "p"),
    ("(-x)", "torch.ones(3)"),
    ("once(h)", "once(x)"),
    ("torch.softmax(x, 0)", "(h +\n  1)"),
    ("x.cpu()", "x[[0, 1, 2]]"),
]
STATEMENTS = [
    "größe = '日本'; y = x * (h +  1)",
    "y = x * h + x / h",
    "y = torch.cat([\n    x,\n    h.flip(\n        0),  # why\n])",
    "y = torch.cat([x * part for part in (h, h)])",
    "y = torch.stack([part * 2 for part in (x, h)])",
    "parts = [x]\ny = torch.cat(parts + [h])",
    "parts = [x, h]\ny = torch.cat(parts)",
    "parts = [x, h]\ny = sum(parts)",
    "y = torch.cat([*[x], h])",
    "y = torch.where(ids != -100, x, torch.zeros(3))",
    "y = x.clone(); y += h",
    "y = x.clone(); y[[2, 1, 0]] = h",
    "y = x.clone(); y[1:] *= h[1:]",
    "h += x\ny = h",
    "h[1:] += x[1:]\ny = h",
    "h.add_(x, alpha=2)\ny = h",
    "h[ids] += 1\ny = h",
    "y = torch.zeros(3)\ny.index_add_(0, ids, x)",
    "y = h[ids]",
    "y = torch.eye(3)[ids, ids]",
    "y = x.numpy().sum()",
    "y = np.mean(np.asarray(x * 2))",
    "y = float(f'{(x * h).sum():.3f}')",
    "y = (lambda v: v * h)(x)",
    "batch = {'a': x, 'b': h}\ny = batch['a'] * batch['b']",
    "y = torch.zeros(3)\nv = torch.ones(3)\nF.batch_norm(x.repeat(2, 1), y, v, training=True)",
    "y = F.cross_entropy(x[None], ids[:1],\n                    weight=h)",
    "loss = nn.CrossEntropyLoss(h)\ny = loss(x[None], ids[:1])",
    "layer = nn.Linear(3, 2)\ny = layer(x)",
    "layer = nn.Linear(3, 2).to(x.device)\ny = layer(h * 2)",
    "f = nn.Bilinear(3, 3, 1).to(x.device)\nbatch = dict(input1=h, input2=x)\ny = f(**batch)",
    "table = nn.Embedding(3, 2)\ny = table(ids)",
    "w = nn.Parameter(torch.ones(3))\n(x * w).sum().backward()\ny = w.grad",
    "a = np.ones(3, 'f')\nw = torch.as_tensor(a)\nw += x\ny = a",
    "p.grad = h * 2\ny = p.grad",
]
CASES = [
    f"y = {op.format(*pair)}" for op, pair in itertools.product(OPERATIONS, OPERANDS)
] + STATEMENTS


def run(source, path, device):
    path.write_text(source, encoding="utf-8")
    names = runpy.run_path(str(path), {"place": device})
    return [*torch.as_tensor(names["y"]).detach().flatten().float().tolist(), len(names["calls"])]


def fixed(code, device, folder):
    """The source with the edits applied, or None if there are none."""
    with kit.repairing(device) as report:
        run(PROLOGUE + code, folder / "faulty.py", device)
    assert report.findings
    edits = [edit for finding in report.findings for edit in finding.edits]
    return (
        edited(folder / "faulty.py", (PROLOGUE + code).encode(), edits).decode() if edits else None
    )


@pytest.mark.parametrize("code", CASES)
def test_the_edit_gives_the_cpus_numbers_without_the_plugin(code, simulated_device, tmp_path):
    source = fixed(code, simulated_device, tmp_path)
    expected = pytest.approx(run(PROLOGUE + code, tmp_path / "cpu.py", kit.CPU))
    assert run(source, tmp_path / "fixed.py", simulated_device) == expected
    assert run(source, tmp_path / "fixed.py", kit.CPU) == expected


MODULE = """\
class Net(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.scale = torch.rand(3)
    def forward(self, v):
        return super().forward(v) * self.scale
y = Net().to(x.device)(x)"""
FROZEN_ENCODER = """\
from transformers import CLIPTextConfig, CLIPTextModel
config = CLIPTextConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1)
net = CLIPTextModel(config)
y = net(ids[None])[0]"""


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("y = x * torch.ones(3)", "torch.ones(3, device=x.device)"),
        ("w = torch.ones(3)\nfor _ in 'ab':\n    y = x * w", "w = torch.ones(3, device=x.device)"),
        ("w = torch.rand(3)\ny = x * w", "w = torch.rand(3).to(x.device)"),
        ("w = torch.ones(3)\ny = x * w\nw.numpy()", "x * w.to(x.device)"),
        ("layer = nn.Linear(3, 2)\ny = layer(x)", "layer = nn.Linear(3, 2).to(x.device)"),
        ("w = torch.atleast_1d(h)\ny = x * w", "x * w.to(x.device)"),
        ("w = [1, 2, 3]\nw = torch.tensor(w)\ny = x * w", "x * w.to(x.device)"),
        ("def f(w=None):\n    if w is not None:\n        return x.clamp(w)\ny = f(h)", "w.to("),
        (FROZEN_ENCODER, "net = CLIPTextModel(config).to(ids.device)"),
        ("y = h == p", "h.to(p.device) == p"),
        (MODULE, 'self.register_buffer("scale", torch.rand(3), persistent=False)'),
    ],
)
def test_it_is_the_edit_that_a_reviewer_would_ask_for(code, expected, simulated_device, tmp_path):
    assert expected in fixed(code, simulated_device, tmp_path)


@pytest.mark.parametrize(
    "code",
    [
        "y = x.numpy()\nif y.flags.writeable: y[0] = 1",
        "def f(v, w=None):\n    return F.cross_entropy(v, ids[:1], weight=w)\ny = f(x[None], h)",
        "def f(v, w=1.0):\n    return v * w\ny = f(x, h)",
        "def f(v, w):\n    return v * w\ny = f(x, h) if len(x) else f(x, 2)",
        "w = h\nif calls:\n    w = 0.5\ny = x * w",
        "class A:\n    def __init__(self, w=2): self.w = w\n    def f(self, v): return v * self.w\n"
        "y = A(h).f(x)",
        "class A:\n    w = 2.0\na = A()\nif not calls: a.w = h\ny = x * a.w",
        "ws = [h, 2.0] if calls else [h]\ny = sum(x * w for w in ws)",
        "ws = [h, 2.0]\ny = x * ws[len(calls)]",
        "ws = {'a': 2.0 if calls else h}\ny = x * ws['a']",
        "y = h\nF.batch_norm(torch.stack([x, x * 2]), y[:], h + 1, training=True)",
    ],
)
def test_an_edit_that_could_lose_a_write_or_break_a_path_is_advice(
    code, simulated_device, tmp_path
):
    assert fixed(code, simulated_device, tmp_path) is None


def test_a_module_with_another_use_is_not_moved_where_it_is_made(simulated_device, tmp_path):
    with kit.repairing(simulated_device) as report:
        code = "net = nn.Linear(3, 2)\nif calls: net(h)\ny = net(x)"
        run(PROLOGUE + code, tmp_path / "job.py", simulated_device)
    (finding,) = report.findings
    assert [edit.replacement for edit in finding.edits] == ["net.to(x.device)"]
    assert finding.fix.endswith("the better place is line 10: nn.Linear(3, 2).to(x.device)")


def test_a_frozen_encoder_on_the_host_is_one_finding(simulated_device, tmp_path):
    with kit.repairing(simulated_device) as report, torch.no_grad():
        run(PROLOGUE + FROZEN_ENCODER, tmp_path / "job.py", simulated_device)
    assert [finding.problem[:22] for finding in report.findings] == ["`net`, a CLIPTextModel"]


def test_a_model_gets_no_global_of_the_scripts(simulated_device, tmp_path):
    model = (
        "class Net(nn.Module):\n    def forward(self, v):\n        return v.sin() * torch.ones(3)"
    )
    source = fixed(f"device = x.device\n{model}\ny = Net()(x)", simulated_device, tmp_path)
    assert "torch.ones(3, device=v.device)" in source


# Each gives `w`, and may update what it was made from.
ORIGINS = [
    ("w = torch.as_tensor(array)", "array *= 2"),
    ("w = torch.from_numpy(array)", "array += 1"),
    ("w = torch.select(table, 0, 1)", "table.mul_(2)"),
    ("w = torch.atleast_1d(row)", "row += 1"),
    ("w = table[0]", "table += 1"),
    ("w = torch.tensor(array)", "array *= 2"),
    ("w = row * 2", "row += 1"),
    ("w = torch.ones(3) if flag else 0.5", "pass"),
    ("ws = {'a': row if flag else 2}\nw = ws['a']", "row += 1"),
    ("ws = [row, 2]\nw = ws[0]", "row += 1"),
    ("w = 2\nif flag:\n    w = row", "row *= 3"),
]
PLACEMENTS = [
    "v = torch.arange(3.0).to(place)",
    "v = torch.arange(3.0)\nif place.type != 'cpu':\n    gpu = place\n    v = v.to(gpu)",
    "device = place\nv = torch.arange(3.0, device=device)",
]
USES = ["total += (v * w).sum().item()", "total += scaled(v + 1, w)", "total += float((w - v)[0])"]


@pytest.mark.parametrize("seed", range(40))
def test_a_generated_program_keeps_its_numbers_on_every_path(seed, simulated_device, tmp_path):
    draw = random.Random(seed)
    (origin, update), path = draw.choice(ORIGINS), tmp_path / "job.py"
    parts = [origin, draw.choice(PLACEMENTS)]
    draw.shuffle(parts)
    source = "\n".join(
        [
            "import numpy, torch",
            "array, row, table, total = numpy.ones(3, 'f'), torch.ones(3), torch.eye(3), 0",
            f"def scaled(a, b{draw.choice(['', '=1.0'])}):\n    return (a * b).sum().item()",
            *parts,
            f"for _ in range(3):\n    {draw.choice(USES)}\n    {update}",
        ]
    )

    def total(text, place, flag):
        path.write_text(text)
        return runpy.run_path(str(path), {"place": place, "flag": flag})["total"]

    with kit.repairing(simulated_device) as report:
        total(source, simulated_device, True)
    edits = [edit for finding in report.findings for edit in finding.edits]
    new = edited(path, source.encode(), edits).decode()
    assert edits or "flag" in origin or "=1.0" in source
    for place, flag in itertools.product([kit.CPU, simulated_device][: 1 + bool(edits)], [0, 1]):
        assert total(new, place, flag) == total(source, kit.CPU, flag)


@pytest.mark.slow
def test_an_edit_that_changes_the_numbers_gives_way_to_one_on_the_line(check, tmp_path):
    (tmp_path / "train.py").touch()
    (tmp_path / "link.py").hardlink_to(tmp_path / "train.py")
    source = """
        import torch
        assert "device" not in open("train.py").read().replace('"device"', "")
        x = torch.rand(2).cuda()
        w = torch.ones(2)
        globals()["w"].mul_(1 + globals()["w"].is_cpu)
        print(x * w)
    """
    done, findings = check(source, "--fix")
    assert (done.returncode, findings, "changed the numbers" in done.stdout) == (0, [], True)
    lines = (tmp_path / "link.py").read_text().splitlines()
    assert (lines[3], lines[5]) == ("w = torch.ones(2)", "print(x * w.to(x.device))")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_copy_of_the_example_is_left_clean(tmp_path):
    source = (kit.ROOT / "examples/five_bugs.py").read_text()
    (tmp_path / "train.py").write_bytes(
        f"# coding: latin-1\n# é\n{source}".replace("\n", "\r\n").encode("latin-1")
    )
    before = (tmp_path / "train.py").read_bytes()
    done, findings = kit.check(tmp_path, "--fix", "train.py", cwd=tmp_path)
    after = (tmp_path / "train.py").read_bytes()
    assert (done.returncode, findings, done.stdout.count(": changed train.py:")) == (0, [], 5), (
        done.stdout
    )
    assert (
        sum(
            old != new for old, new in zip(before.split(b"\r\n"), after.split(b"\r\n"), strict=True)
        )
        == 5
    )


BUG = "import torch\nx = torch.ones(2).cuda()\nx * torch.ones(2)  # é"


@pytest.mark.slow
def test_an_edit_that_does_not_end_its_finding_is_undone(check, tmp_path):
    picky = "class Picky(torch.Tensor):\n    def to(self, *args): return self\n"
    picky += "h = x.cpu().as_subclass(Picky)\nx.mul(h)\nh"
    done, findings = check(f"{BUG}\n{picky}", "--fix")
    assert (done.returncode, kit.lines(findings), "undone" in done.stdout) == (1, [7], True)
    assert (tmp_path / "train.py").read_text() == f"{BUG}\n{picky}".replace(
        "2)  #", "2, device=x.device)  #"
    )


@pytest.mark.slow
def test_a_file_that_changes_meanwhile_is_left_alone(check, tmp_path):
    done, _ = check(f"{BUG}\nimport os; os.system('echo >> train.py')", "--fix", "--allow-writes")
    assert (done.returncode, "has changed" in done.stdout) == (1, True)
    assert "device=" not in (tmp_path / "train.py").read_text()


@pytest.mark.slow
def test_diff_prints_a_patch_and_nothing_else(check, tmp_path):
    done, _ = check(f"print('noise')\n{BUG}", "--diff")
    assert done.stdout.startswith("--- a/train.py\n+++ b/train.py\n")
    assert "+x * torch.ones(2, device=x.device)  # é\n\\ No newline" in done.stdout
    assert (done.returncode, (tmp_path / "train.py").read_text().endswith(BUG)) == (1, True)


@pytest.mark.slow
def test_a_notebook_is_fixed_in_place(tmp_path):
    sources = "%pip x", BUG.splitlines(True), *["x + x.cpu()"] * 2
    cells = [{"cell_type": "code", "source": source} for source in sources]
    before = json.dumps({"cells": cells}, indent=3, ensure_ascii=False)
    (tmp_path / "a.ipynb").write_text(before, encoding="utf-8")
    done, _ = kit.check(tmp_path, "--fix", "a.ipynb", cwd=tmp_path)
    expected = before.replace("2)  #", "2, device=x.device)  #").replace(
        "x.cpu()", "x.to(x.device)"
    )
    assert (done.returncode, (tmp_path / "a.ipynb").read_text(encoding="utf-8")) == (0, expected)
