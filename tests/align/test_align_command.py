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
@pytest.mark.parametrize(
    ("source", "status", "message"),
    kit.first(
        1,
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
    ),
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
