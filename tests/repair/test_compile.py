import pytest
import torch
from torch._dynamo.comptime import comptime
from torch._dynamo.utils import counters

import kit
from kit import EachStep, Scaled
from trainer_plugins import DevicePlacementCallback
from trainer_plugins._placement.batch.kept import kept
from trainer_plugins._placement.repair.repairer import Repairer


class LegalMixes(Scaled):
    def forward(self, x):
        order = torch.arange(16).flip(0)
        return (self.inner(x) * self.scale[0])[..., order] + self.scale.to(x)


def build(device, callbacks, layer=None, **changes):
    torch._dynamo.reset()
    counters.clear()
    model = kit.llama(num_hidden_layers=1)
    if layer:
        model.model.norm = layer(model.model.norm)
    settings = {"torch_compile": True, "torch_compile_backend": "eager", "max_steps": 5}
    return kit.trainer(device, model=model, callbacks=callbacks, **settings | changes)


@pytest.fixture(autouse=True)
def no_compile_flags_left(monkeypatch):
    for name in ("ACCELERATE_DYNAMO_BACKEND", "ACCELERATE_DYNAMO_MODE"):
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)


@pytest.mark.parametrize("layer", [None, LegalMixes])
def test_no_more_graph_breaks_or_compilations(layer, device):
    def run(callbacks):
        losses = kit.trained(build(device, callbacks, layer))
        return losses, sum(counters["graph_break"].values()), counters["stats"]["unique_graphs"]

    expected = run([])
    assert expected[2] > 0
    assert run([DevicePlacementCallback(strict=True)]) == expected


def test_a_mismatch_in_a_compiled_model_is_repaired_without_recompiling(device):
    graphs = {}
    count = EachStep(lambda model, step: graphs.update({step: counters["stats"]["unique_graphs"]}))
    (finding,) = kit.assert_repaired(
        lambda d, c: build(d, [*c, count], Scaled), device, fails_with="(?i)device"
    )
    assert (finding.count, finding.file) == (5, Scaled.forward.__code__.co_filename)
    assert 0 < graphs[2] == graphs[5]
    assert not torch._dynamo.eval_frame._debug_get_cache_entry_list(Repairer.run)


def test_a_mismatch_in_the_loop_over_layers_is_repaired(device):
    def build_with_own_mlps(device, callbacks):
        trainer = build(device, callbacks, max_steps=2)
        (layer,) = trainer.model.model.layers
        layer.mlp = Scaled(layer.mlp)
        return trainer

    (finding,) = kit.assert_repaired(build_with_own_mlps, device, fails_with="(?i)device")
    assert (finding.count, finding.file) == (2, Scaled.forward.__code__.co_filename)


traces = []


def count_a_trace(context):
    traces.append(None)


class Counted(Scaled):
    def forward(self, x):
        x = self.inner(x)
        comptime(count_a_trace)
        return x * self.scale


def test_the_frames_around_a_mismatch_do_not_each_trace_the_model(device):
    traces.clear()
    kit.trained(build(device, [DevicePlacementCallback()], Counted, max_steps=1))
    assert len(traces) <= 3  # from the outermost frame, and twice as a frame of its own


def test_a_refused_full_graph_leaves_no_break_for_the_next(device):
    def outer(a, b):
        return inner(a + 1, b)

    def inner(a, b):
        return a * b

    torch._dynamo.reset()
    compiled = torch.compile(outer, backend="eager", fullgraph=True)
    ones = torch.ones(2, device=device)
    with kit.repairing(device):
        with pytest.raises(Exception, match="different devices"):
            compiled(ones, torch.ones(2))
        assert compiled(ones, ones).tolist() == [2, 2]


class Average(torch.nn.BatchNorm1d):
    def forward(self, x):
        self.running_mean = self.running_mean * 0.5 + x
        return self.running_mean + 1


def test_a_module_that_assigns_a_buffer_is_compiled_once_for_all_runs(device):
    torch._dynamo.reset()
    counters.clear()
    compiled = torch.compile(Average(1).to(device), backend="eager", fullgraph=True)
    for expected in (2, 2.5, 2.75):
        with kit.repairing(device):
            assert compiled(torch.ones(1, device=device)).item() == expected
    assert counters["stats"]["unique_graphs"] == 1


def test_a_kept_key_adds_no_graph_break(device):
    torch._dynamo.reset()
    lengths = kept(torch.ones(2))
    compiled = torch.compile(
        lambda x, lengths: x * lengths.to(x.device), backend="eager", fullgraph=True
    )
    assert compiled(torch.ones(2, device=device), lengths).tolist() == [1, 1]


def test_a_mismatch_in_a_full_graph_is_explained(device):
    torch._dynamo.reset()
    compiled = torch.compile(lambda a, b: a * b, backend="eager", fullgraph=True)
    with kit.repairing(device), pytest.raises(Exception, match="different devices"):
        compiled(torch.ones(2), torch.ones(2, device=device))
