"""Runs that train without a crash, on the wrong thing. A real run only logs them."""

import peft
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

import kit
from trainer_plugins import DevicePlacementCallback, SanityCheckCallback


def found(device=kit.CPU, *, more=(), prepare=lambda trainer: None, **options):
    """The operations of the findings, and the run's numbers."""
    callback = SanityCheckCallback()
    trainer = kit.trainer(device, callbacks=[callback, *more], **options)
    prepare(trainer)
    numbers = kit.trained(trainer)
    return [finding.operation for finding in callback.report.findings], numbers


def with_loss(finish):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits = model(input_ids=inputs["input_ids"]).logits[:, :-1]
            losses = cross_entropy(logits.mT, inputs["labels"][:, 1:], reduction="none")
            return finish(losses, num_items_in_batch)

    return {"cls": Own, "gradient_accumulation_steps": 4}


@pytest.mark.parametrize(
    ("finish", "is_undivided"),
    [
        (lambda losses, items: losses.mean(), True),
        (lambda losses, items: losses.sum() / (losses > 0).sum() + 0.3 * losses.max(), True),
        (lambda losses, items: losses.sum() / items, False),
        (lambda losses, items: losses.sum() / int(items), False),
        (lambda losses, items: losses.mean() / 4, False),
        (lambda losses, items: 0.25 * losses.mean(), False),
        (lambda losses, items: losses.sum() / ((losses > 0).sum() * 4), False),
        (lambda losses, items: (losses / 4).mean(), False),
        (lambda losses, items: losses.sum(), False),
    ],
)
def test_a_mean_that_nobody_divides_is_found(finish, is_undivided):
    assert found(**with_loss(finish))[0] == ["undivided loss"] * is_undivided


def test_the_advised_setting_gives_the_loss_of_one_large_batch(device):
    options = with_loss(lambda losses, items: losses.mean()) | {"max_steps": 1}
    _, (undivided, _) = found(device, more=[DevicePlacementCallback()], **options)
    mend = lambda trainer: setattr(trainer, "model_accepts_loss_kwargs", False)  # noqa: E731
    findings, (mended, _) = found(device, prepare=mend, **options)
    whole = options | {"gradient_accumulation_steps": 1, "per_device_train_batch_size": 8}
    assert kit.trained(kit.trainer(device, **whole))[0] == pytest.approx(mended)
    assert (findings, undivided) == ([], pytest.approx(4 * mended))


def test_a_stock_model_that_does_not_divide_gets_a_note(caplog):
    config = transformers.T5Config(vocab_size=kit.VOCABULARY, d_model=8, d_ff=8, num_layers=1)
    config.decoder_start_token_id = 0
    model = transformers.T5ForConditionalGeneration(config)
    assert found(model=model, gradient_accumulation_steps=2)[0] == []
    assert "2 times too large" in caplog.text
    caplog.clear()
    assert (found(gradient_accumulation_steps=2)[0], "too large" in caplog.text) == ([], False)


@pytest.mark.parametrize(
    ("first", "is_double"), [([2, 2, 5], True), ([2, 5, 2], False), ([2, 2, 2], False)]
)
def test_two_start_tokens_in_every_row_are_found(first, is_double):
    data = [{"input_ids": torch.tensor([*first, 6 + number, 7])} for number in range(8)]
    findings, _ = found(model=kit.llama(bos_token_id=2), data=data)
    assert findings == ["two start tokens"] * is_double


@pytest.mark.parametrize(
    ("noise", "saved", "is_found"),
    [(1e-7, None, True), (1e-7, ["lm_head"], False), (0.01, None, False)],
)
def test_a_frozen_target_that_equals_other_tokens_is_found(noise, saved, is_found):
    model = kit.llama()
    with torch.no_grad():
        model.lm_head.weight[-3:] = model.lm_head.weight[-1] + noise * torch.randn(3, 16)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, modules_to_save=saved))
    data = [{"input_ids": torch.tensor([3 + n, 4, kit.VOCABULARY - 1])} for n in range(8)]
    assert found(model=model, data=data)[0] == ["frozen token"] * is_found


EVAL_MODE = """
    import kit, torch, transformers
    config = transformers.GPT2Config(vocab_size=30, n_embd=12, n_layer=1)
    model = transformers.GPT2LMHeadModel(config).cuda().eval()
    {}
    optimizer, ids = torch.optim.AdamW(model.parameters()), torch.arange(8)[None].cuda()
    for _ in range(4):
        model(ids, labels=ids).loss.backward(), optimizer.step(), optimizer.zero_grad()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "status", "is_said"),
    kit.first(
        2,
        [
            ("model.gradient_checkpointing_enable()", 1, True),
            ("", 0, True),
            ("model.train().gradient_checkpointing_enable()", 0, False),
        ],
    ),
)
def test_eval_mode_is_a_fault_with_checkpointing_and_else_a_note(line, status, is_said, check):
    done, _ = check(EVAL_MODE.format(line))
    assert (done.returncode, "eval() mode" in done.stdout + done.stderr) == (status, is_said)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_align_names_a_loss_that_grows_with_the_ranks(tmp_path):
    (tmp_path / "train.py").write_text(
        "import kit, transformers as t\n"
        "config = t.DistilBertConfig(vocab_size=30, dim=12, hidden_dim=8, n_layers=1)\n"
        "kit.trainer(None, model=t.DistilBertForMaskedLM(config)).train()"
    )
    done = kit.command("align", tmp_path / "train.py")
    assert (done.returncode, "With 2 ranks" in done.stdout) == (1, True), done.stdout + done.stderr
    assert "model_accepts_loss_kwargs = False" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("after_an_epoch", "is_said"),
    kit.first(
        2,
        [
            ("model.eval()", True),
            ("model.eval()(x).sum().backward(), model.train(), model[1].eval()", False),
            ("model.eval(), model.train()", False),
        ],
    ),
)
def test_a_model_that_an_evaluation_leaves_in_eval_mode_gets_a_note(after_an_epoch, is_said, check):
    done, _ = check(f"""
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).cuda()
        optimizer, x = torch.optim.SGD(model.parameters(), 0.01), torch.randn(8, 4).cuda()
        for epoch in range(5):
            for _ in range(500):
                optimizer.zero_grad(), model(x).square().mean().backward(), optimizer.step()
            {after_an_epoch}
        """)
    assert (done.returncode, "eval() mode" in done.stderr) == (0, is_said), done.stderr
