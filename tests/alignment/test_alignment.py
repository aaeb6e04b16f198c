import re

import pytest
import torch

import kit
from trainer_plugins.alignment import assert_aligned, assert_models_aligned


def test_floats_across_devices_and_dtypes(device):
    assert_aligned(
        "logits", torch.ones(2, device=device), torch.ones(2, dtype=torch.float64) + 1e-4
    )
    statistics = "mean_abs=5.000e-01 max_abs=1.000e+00 rel_norm=7.071e-01"
    message = f"[rank0] logits not close: {statistics} (rtol=0.001, atol=0.0001)"
    with pytest.raises(AssertionError, match=f"^{re.escape(message)}$"):
        assert_aligned("logits", torch.tensor([1.0, 2.0], device=device), torch.ones(2))


def test_integers_are_exact():
    with pytest.raises(AssertionError, match="1 of 2 elements mismatch"):
        assert_aligned("experts", torch.tensor([10**6, 1]), torch.tensor([10**6 + 1, 1]))


def test_gradients_go_by_relative_norm():
    expected = torch.tensor([100.0, 0.0])
    assert_aligned("weight.grad", expected + 0.01, expected)
    with pytest.raises(AssertionError):
        assert_aligned("weight", expected + 0.01, expected)
    with pytest.raises(AssertionError, match=r"rel_norm=1.000e\+00"):
        assert_aligned("w", expected * 2e-8, expected * 1e-8, is_gradient=True)


@pytest.mark.parametrize("name", ["loss", "gradient"])
def test_nan_never_passes(name):
    nan, one = torch.tensor([torch.nan]), torch.ones(1)
    for pair in ((nan, nan), (nan, one), (one, nan)):
        with pytest.raises(AssertionError, match="1 NaN"):
            assert_aligned(name, *pair)


def test_shapes_never_broadcast():
    with pytest.raises(AssertionError, match=r"\[1\], expected \[2\]"):
        assert_aligned("x", torch.ones(1), torch.ones(2))


def test_statistics_are_computed_on_failure_only(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "mean", None)
    assert_aligned("x", torch.ones(2), torch.ones(2))
    with pytest.raises(TypeError):
        assert_aligned("x", torch.ones(2), torch.zeros(2))


def test_the_first_diverging_module_is_named(device):
    baseline, other, batch = kit.llama(), kit.llama().to(device), kit.collate(kit.examples(2))
    assert_models_aligned(baseline, other, batch)
    other.model.layers[1].mlp.up_proj.weight.data *= 30
    with pytest.raises(
        AssertionError, match="first module that diverges: model.layers.1.mlp.up_proj"
    ):
        assert_models_aligned(baseline, other, batch)
    assert not any(module._forward_hooks for module in other.modules())


def test_a_fault_in_backward_alone_is_traced_to_its_module():
    other = kit.llama()
    other.model.layers[0].mlp.register_full_backward_pre_hook(lambda module, grads: (grads[0] * 2,))
    with pytest.raises(
        AssertionError, match=r"(?s)in backward: model.layers.0.mlp.down_proj.*input embedding"
    ):
        assert_models_aligned(kit.llama(), other, kit.collate(kit.examples(2)))


def test_a_batch_without_labels_is_explained():
    with pytest.raises(ValueError, match="Put labels in the batch"):
        assert_models_aligned(
            kit.llama(), kit.llama(), {"input_ids": torch.ones(1, 2, dtype=torch.long)}
        )
