import pytest

import kit

EXAMPLE = kit.ROOT / "examples/per_rank_mean.py"
IMPORTS = "import kit, torch, trl_kit\n"


@pytest.mark.slow
def test_a_mean_over_each_ranks_tokens_is_caught(tmp_path):
    done = kit.command("align", "--steps=1", EXAMPLE, cwd=tmp_path)
    assert (done.returncode, "gradient of transformer.wte.weight not close" in done.stdout) == (
        1,
        True,
    ), done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.exhaustive  # the Hub's tests align stock losses too
def test_the_stock_loss_is_aligned_in_spite_of_dropout(tmp_path):
    done = kit.command("align", EXAMPLE, "--stock", cwd=tmp_path)
    assert (done.returncode, "aligned over 3 steps" in done.stdout) == (0, True), done.stderr


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("source", "status", "message"),
    [
        (
            "trl_kit.sft(None, [], gradient_accumulation_steps=2, bf16=True).train()",
            0,
            "aligned over",
        ),
        (
            # BERT's key biases have gradients of pure rounding noise.
            "from transformers import BertConfig, BertForMaskedLM\n"
            "model = BertForMaskedLM(BertConfig(hidden_size=96, num_hidden_layers=2))\n"
            "kit.trainer(None, model=model, average_tokens_across_devices=False).train()",
            0,
            "aligned over",
        ),
        (
            "draw = lambda row: {'input_ids': row['input_ids'] // torch.randint(1, 3, (6,))}\n"
            "noisy = lambda rows: kit.collate([*map(draw, rows)])\n"
            "kit.trainer(None, collator=noisy).train()",
            2,
            "different samples",
        ),
        ("kit.trainer(None)", 2, "no Trainer took a step"),
    ],
)
def test_other_scripts(source, status, message, tmp_path):
    (tmp_path / "train.py").write_text(IMPORTS + source)
    done = kit.command("align", tmp_path / "train.py")
    assert (done.returncode, message in done.stdout + done.stderr) == (status, True), (
        done.stdout + done.stderr
    )


@pytest.mark.slow
@pytest.mark.exhaustive
def test_deepspeed_is_refused(tmp_path):
    (tmp_path / "train.py").write_text(
        "import kit\nkit.trainer(kit.CPU, deepspeed={'a': 1}).train()"
    )
    done = kit.command("align", tmp_path / "train.py")
    assert (done.returncode, "without its DeepSpeed config" in done.stderr) == (2, True)


FEATURES = """
import transformers
from torch import nn

class Net(nn.Module):
    def __init__(self, noise=0.0, weights=None, first=nn.Identity()):
        super().__init__()
        self.noise, self.weights, self.body = noise, weights, nn.Sequential(first, nn.Linear(4, 2))

    def forward(self, x, labels):
        logits = self.body(x + self.noise * torch.randn_like(x))
        return {"loss": nn.functional.cross_entropy(logits, labels, self.weights)}

rows = [{"x": torch.randn(4), "labels": int(i % 3 == 0)} for i in range(64)]
stack = transformers.default_data_collator
flip = lambda rows: stack([row | {"x": row["x"][torch.randperm(4)]} for row in rows])
train = lambda model, collator=stack, **changes: kit.trainer(
    None, model=model, collator=collator, data=rows, **changes
).train()
"""
EARLY_STOPPING = """
stop = transformers.EarlyStoppingCallback()
often = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
train(Net().bfloat16(), callbacks=[stop], **often)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "status", "message"),
    kit.first(
        1,
        [
            ("train(Net(noise=1))", 2, "draws random numbers"),
            ("train(Net(), flip)", 2, "different samples"),
            ("train(Net(noise=0.003, weights=torch.tensor([1.0, 9])))", 1, "gradient of body.1"),
            ("train(Net(first=nn.BatchNorm1d(4)))", 1, "body.0 is a batch norm"),
            (EARLY_STOPPING, 0, "weights in half precision are float32"),
        ],
    ),
)
def test_a_difference_counts_only_if_the_ranks_cause_it(source, status, message, tmp_path):
    (tmp_path / "train.py").write_text(IMPORTS + FEATURES + source)
    done = kit.command("align", tmp_path / "train.py")
    output = done.stdout + done.stderr
    assert (done.returncode, message in output) == (status, True), output


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_loop_with_no_trainer_is_refused_at_its_first_step(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])\n"
        "while True:\n"
        "    optimizer.step()\n"
    )
    done = kit.command("align", "--timeout=60", tmp_path / "train.py")
    assert (done.returncode, "a loop of its own" in done.stderr) == (2, True), done.stderr
