"""`--shrink` changes sizes. That must neither hide a job's fault nor make one."""

import pytest
import torch
import transformers

import kit
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.stand_ins import install
from trainer_plugins._rehearsal.check.job import shrink
from trainer_plugins._rehearsal.check.job.coverage import CoverageLog
from trainer_plugins._rehearsal.check.job.departures import Departures
from trainer_plugins._rehearsal.check.messages import Settings
from trainer_plugins._rehearsal.folder import RunFolder

classifier = transformers.AutoModelForSequenceClassification


@pytest.fixture
def shrinking(tmp_path):
    def begin():
        coverage = CoverageLog(folder := RunFolder.create(tmp_path))
        departures = Departures(folder, settings := Settings(), coverage)
        install(patches, shrink.stand_ins(settings, departures, coverage, may_drop=bool))

    with Patches() as patches:
        yield begin


def saved(folder, head="ForSequenceClassification", **sizes):
    kit.llama(head, **sizes).save_pretrained(folder)
    return folder


def loads(folder, **options):
    try:
        classifier.from_pretrained(folder, **options)
    except RuntimeError as error:
        if "ignore_mismatched_sizes" not in str(error):
            raise
        return False
    return True


@pytest.mark.parametrize(
    ("head", "options", "fits"),
    [
        ("ForSequenceClassification", {"num_labels": 5}, False),
        ("ForSequenceClassification", {"num_labels": 5, "ignore_mismatched_sizes": True}, True),
        ("ForSequenceClassification", {"vocab_size": 40}, False),
        ("ForSequenceClassification", {"num_hidden_layers": 1}, True),
        ("ForSequenceClassification", {"max_position_embeddings": 99}, True),
        ("ForCausalLM", {"num_labels": 5}, True),
    ],
)
def test_a_checkpoint_fits_a_config_as_it_does_when_its_weights_are_read(
    head, options, fits, shrinking, tmp_path
):
    folder = saved(tmp_path / "model", head, hidden_size=320)
    really = loads(folder, **options)
    shrinking()
    assert (really, loads(folder, **options)) == (fits, fits)


def test_a_shrunk_checkpoint_loads_with_the_real_config(shrinking, tmp_path):
    real = saved(tmp_path / "real", hidden_size=320)
    shrinking()
    classifier.from_pretrained(real).save_pretrained(tmp_path / "tuned")
    assert loads(tmp_path / "tuned", config=transformers.AutoConfig.from_pretrained(real))
    assert not loads(tmp_path / "tuned", num_labels=5)


def test_two_models_are_equally_wide_only_if_they_really_are(shrinking, tmp_path):
    folders = [saved(tmp_path / f"m{i}", hidden_size=w) for i, w in enumerate((320, 384, 320))]
    shrinking()
    assert [classifier.from_pretrained(f).config.hidden_size for f in folders] == [64, 96, 64]


def test_heads_that_do_not_divide_still_fail(shrinking):
    shrinking()
    config = transformers.BertConfig(hidden_size=400, num_attention_heads=12, vocab_size=30)
    with pytest.raises(ValueError, match="not a multiple"):
        transformers.BertModel(config)(torch.ones(1, 2, dtype=torch.long))


INDEXING = """
    import kit, torch, transformers
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    class Picking(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            out = model(**inputs, output_hidden_states=True)
            last, at = out.hidden_states[-1], torch.tensor([{index}], device=model.device)
            return out.loss + last[{where}].mean()
    kit.trainer(None, model=model, cls=Picking, per_device_train_batch_size=8).train()
"""


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("where", "index", "status", "words"),
    [
        ("at", 7, 0, "real batch size"),
        ("..., at", 300, 0, "real width"),
        ("at", 8, 1, "real batch size"),
        ("..., at", 320, 1, "real width"),
    ],
)
def test_an_index_is_held_against_the_real_size(where, index, status, words, check, tmp_path):
    saved(tmp_path / "model", "ForCausalLM", hidden_size=320)
    done, _ = check(INDEXING.format(where=where, index=index), "--shrink")
    assert (done.returncode, words in done.stderr) == (status, True), done.stderr
