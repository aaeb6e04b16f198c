"""The user's code runs unwatched only while it cannot get a tensor from another device."""

import dataclasses
import functools
import gc
import math
import runpy
import sys
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import kit
from trainer_plugins import DevicePlacementCallback
from trainer_plugins._placement.repair.watching.mode import RepairMode

WIDTH, LATE, STEPS = 16, 3, 5
HOST = torch.linspace(1, 2, WIDTH)
SETTINGS = {"max_steps": STEPS, "optim": "sgd"}
THIS = sys.modules[__name__]
PLAIN_LOSS, WEIGHTED_LOSSES = nn.BCEWithLogitsLoss(), [nn.BCEWithLogitsLoss(HOST)]
WEIGH = WEIGHTED_LOSSES[0].forward
scale = None  # a global that a test sets


def ramp(device="cpu"):
    return torch.linspace(1, 2, WIDTH).to(device)


def doubled(x):
    return x * 2


def with_a_default(x, factor=HOST):
    return x * factor


@functools.wraps(F.softsign)
def posing(x):
    return x * HOST


@torch.no_grad()
def detached(x):
    return x + 1


@dataclasses.dataclass
class Output:
    hidden: torch.Tensor
    extra: torch.Tensor | None = None


@dataclasses.dataclass
class OutputWithADefault:
    extra: torch.Tensor = dataclasses.field(default_factory=ramp)


class Settings:
    def __init__(self, **values):
        vars(self).update(values)


class Layer(nn.Module):
    """Applies `body` from step LATE on, in a branch that has not run when trust is given."""

    def __init__(self, body, device):
        super().__init__()
        self.inner, self.gain = nn.Linear(WIDTH, WIDTH), nn.Parameter(ramp())
        self.register_buffer("shift", ramp())
        self.body, self.step, self.optional, self.dtype = body, 0, None, torch.float32
        self.plain, self.listed = ramp(device), [ramp(device)]
        self.settings, self.place = Settings(table=ramp(device), rate=2.0), "cpu"
        self.inner.note, self.parts = ramp(device), nn.ModuleList()
        self.masks = nn.Transformer(custom_encoder=nn.Identity(), custom_decoder=nn.Identity())

    def forward(self, x):
        x = self.inner(x)
        return self.body(self, x) if self.step >= LATE else x

    def helper(self, x):
        return x * self.gain

    @property
    def both(self):
        return self.gain + self.shift


def like_x(layer, x):
    device, dtype = x.device, x.dtype
    return x * torch.arange(WIDTH, device=device).to(dtype)


def counting(layer, x):
    layer.step += 1
    return x


CONFINED = {
    "operators": lambda m, x: F.silu(x) * torch.tanh(x).pow(2) / math.sqrt(x.shape[-1]),
    "own_state": lambda m, x: x * m.gain + m.shift + m.plain + m.listed[0] + m.settings.table,
    "methods": lambda m, x: m.helper(x) + m.both + m.inner.weight[0],
    "functions": lambda m, x: doubled(x) + detached(x),
    "factories": lambda m, x: x * torch.ones(WIDTH, device=x.device) + x.new_ones(WIDTH),
    "likes": lambda m, x: x * torch.ones_like(x) + torch.zeros_like(x, dtype=x.dtype),
    "casts": lambda m, x: x.to(torch.float64).to(m.dtype).to(x.device).type_as(x),
    "local_names": like_x,
    "branch_on_data": lambda m, x: x if x.sum() > 0 else x * m.settings.rate,
    "comprehension": lambda m, x: sum(part * i for i, part in enumerate([x, x])),
    "output_class": lambda m, x: Output(x).hidden,
    "checkpoint": lambda m, x: checkpoint(m.helper, x, use_reentrant=False),
    "counter": counting,
    "global_loss": lambda m, x: x * PLAIN_LOSS(x, x),
}


def times(factor):
    return lambda m, x: x * factor


def imports(layer, x):
    from torch import ones

    return x * ones(WIDTH)


def rebinds_its_device(layer, x):
    device = x.device
    for device in ["cpu"]:  # noqa: B007
        pass
    return x * torch.ones(WIDTH, device=device)


def hides_a_factory(layer, x):
    make = torch.ones
    return x * make(WIDTH)


UNCONFINED = {
    "factory": lambda m, x: x * torch.linspace(1, 2, WIDTH),
    "from_data": lambda m, x: x * torch.tensor([2.0] * WIDTH),
    "from_numpy": lambda m, x: x * torch.from_numpy(np.ones(WIDTH, "float32")),
    "legacy_constructor": lambda m, x: x * torch.FloatTensor([2.0] * WIDTH),
    "overload_without_a_tensor": lambda m, x: x + torch.normal(1.0, 0.0, (WIDTH,)),
    "named_device": lambda m, x: x * torch.ones_like(x, device="cpu"),
    "device_in_a_mapping": lambda m, x: x * x.new_ones(WIDTH, **{"device": "cpu"}),
    "device_in_an_attribute": lambda m, x: x * x.to(m.place),
    "type_by_keyword": lambda m, x: x * x.type(dtype="torch.FloatTensor"),
    "alias_of_a_method": lambda m, x: x * [x.new_ones][0](WIDTH, **{"device": "cpu"}),
    "alias_of_a_like": lambda m, x: x * [torch.ones_like][0](x, **{"device": "cpu"}),
    "cpu": lambda m, x: x * x.cpu(),
    "cpu_by_name": lambda m, x: x * getattr(x, m.place)(),
    "like_a_global": lambda m, x: x * x.type_as(HOST),
    "numpy": lambda m, x: x * float(x.detach().numpy().mean()),
    "global": lambda m, x: x * HOST,
    "in_a_helper": lambda m, x: x * ramp(),
    "default_argument": lambda m, x: with_a_default(x),
    "default_field": lambda m, x: x * OutputWithADefault().extra,
    "partial": functools.partial(lambda factor, m, x: x * factor, HOST),
    "closure": times(HOST),
    "static_method": lambda m, x: x * m.masks.generate_square_subsequent_mask(WIDTH)[-1].exp(),
    "named_as_a_librarys": lambda m, x: posing(x),
    "new_module": lambda m, x: nn.LayerNorm(WIDTH)(x),
    "evaluated_text": lambda m, x: x * eval("HOST"),
    "import": imports,
    "loss_with_weights": lambda m, x: x * WEIGHTED_LOSSES[0](x, x.detach()),
    "method_of_a_loss": lambda m, x: x * WEIGH(x, x.detach()),
    "rebound_name": rebinds_its_device,
    "alias": hides_a_factory,
}

# What the code reads, and how that comes to be on the host once the code is trusted.
# Each lambda has a line to itself: two on one line cannot be told apart, and stay watched.
CHANGES = {
    "attribute": (
        lambda m, x: x * m.plain,
        lambda m, put: put(m, "plain", ramp()),
    ),
    "data": (
        lambda m, x: x * m.plain,
        lambda m, put: setattr(m.plain, "data", ramp()),
    ),
    "buffer": (
        lambda m, x: x * m.shift,
        lambda m, put: m._buffers.update(shift=ramp()),
    ),
    "of_a_child": (
        lambda m, x: x * m.inner.note,
        lambda m, put: put(m.inner, "note", ramp()),
    ),
    "was_none": (
        lambda m, x: x if m.optional is None else x * m.optional,
        lambda m, put: put(m, "optional", ramp()),
    ),
    "was_missing": (
        lambda m, x: x * getattr(m, "late", 1),
        lambda m, put: put(m, "late", ramp(), raising=False),
    ),
    "of_the_class": (
        lambda m, x: x * getattr(m, "late", 1),
        lambda m, put: put(Layer, "late", ramp(), raising=False),
    ),
    "was_a_number": (
        lambda m, x: x * m.settings.rate,
        lambda m, put: put(m.settings, "rate", ramp()),
    ),
    "record": (
        lambda m, x: x * m.settings.table,
        lambda m, put: put(m, "settings", types.SimpleNamespace(table=ramp())),
    ),
    "item": (
        lambda m, x: x * m.listed[0],
        lambda m, put: m.listed.__setitem__(0, ramp()),
    ),
    "appended": (
        lambda m, x: x * m.listed[-1],
        lambda m, put: m.listed.append(ramp()),
    ),
    "dtype": (
        lambda m, x: x * x.to(m.dtype),
        lambda m, put: put(m, "dtype", "cpu"),
    ),
    "global": (
        lambda m, x: x if scale is None else x * scale,
        lambda m, put: put(THIS, "scale", ramp()),
    ),
    "of_a_loss": (
        lambda m, x: x * PLAIN_LOSS(x, x.detach()),
        lambda m, put: put(PLAIN_LOSS, "_buffers", {"weight": ramp(), "pos_weight": None}),
    ),
    "function": (
        lambda m, x: doubled(x),
        lambda m, put: put(THIS, "doubled", with_a_default),
    ),
    "method": (
        lambda m, x: m.helper(x),
        lambda m, put: put(Layer, "helper", UNCONFINED["cpu"]),
    ),
    "of_a_tensor": (
        lambda m, x: x * getattr(m.gain, "late", 1),
        lambda m, put: put(m.gain, "late", ramp(), raising=False),
    ),
    "of_a_list_of_modules": (
        lambda m, x: x * getattr(m.parts, "late", 1),
        lambda m, put: put(m.parts, "late", ramp(), raising=False),
    ),
    "reloaded_code": (
        lambda m, x: doubled(x),
        lambda m, put: put(doubled, "__code__", posing.__code__),
    ),
    "library_function": (
        lambda m, x: F.softsign(x),
        lambda m, put: put(F, "softsign", with_a_default),
    ),
}


class Stack(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.embed, self.layer = nn.Embedding(kit.VOCABULARY, WIDTH), layer

    def forward(self, input_ids, **unused):
        return {"loss": self.layer(self.embed(input_ids)).pow(2).mean()}


def builder(body, change=lambda layer: None):
    def each_step(model, step):
        model.layer.step = step
        if step == LATE + 1:
            change(model.layer)

    def build(device, callbacks):
        torch.manual_seed(0)
        model, callbacks = Stack(Layer(body, device)), [*callbacks, kit.EachStep(each_step)]
        return kit.trainer(device, model=model, callbacks=callbacks, **SETTINGS)

    return build


def watched_products(trainer):
    """How many `linear` calls the mode sees in the last step."""
    calls = []

    def count(frame, event, argument):
        if event == "call" and frame.f_code is RepairMode.__torch_function__.__code__:
            calls.append(frame.f_locals["func"])

    last = kit.EachStep(lambda model, step: sys.setprofile(count if step == STEPS - 1 else None))
    trainer.add_callback(last)
    trainer.train()
    assert calls
    return sum(call in (F.linear, torch.Tensor.mul, torch.Tensor.pow) for call in calls)


@pytest.mark.parametrize("name", CONFINED)
def test_confined_code_runs_unwatched_with_the_same_bits(name, device):
    build = builder(CONFINED[name])
    trainer = build(device, [DevicePlacementCallback(strict=True)])
    assert watched_products(trainer) == 0
    assert kit.history(trainer) == kit.trained(build(device, []))


@pytest.mark.parametrize("name", UNCONFINED)
def test_a_late_branch_that_can_leave_the_device_is_repaired(name, device):
    findings = kit.assert_repaired(builder(UNCONFINED[name]), device)
    assert [finding.count for finding in findings] == [STEPS - LATE]


@pytest.mark.parametrize("name", CHANGES)
def test_a_late_change_to_what_trusted_code_reads_is_repaired(name, device, monkeypatch):
    def build(device, callbacks):
        monkeypatch.undo()
        return builder(body, lambda layer: change(layer, monkeypatch.setattr))(device, callbacks)

    body, change = CHANGES[name]
    assert watched_products(builder(body)(device, [DevicePlacementCallback()])) == 0
    assert [finding.count for finding in kit.assert_repaired(build, device)] == [1]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, extra=None, is_late=False):
        x = self.inner(x)
        if is_late:
            x = x * (extra() if callable(extra) else getattr(extra, "table", extra))
        return x.square().mean()


class Source:
    @property
    def table(self):
        return HOST


@pytest.mark.parametrize("extra", [HOST, ramp, Source()], ids=["tensor", "function", "object"])
def test_an_argument_that_only_a_late_branch_reads_is_repaired(extra, device):
    def loss(trainer, model, inputs):
        x = F.one_hot(inputs["input_ids"] % WIDTH, WIDTH).float()
        return model(x, extra, trainer.state.global_step >= LATE)

    def build(device, callbacks):
        torch.manual_seed(0)
        cls = kit.with_loss(loss)
        return kit.trainer(device, cls=cls, model=Model(), callbacks=callbacks, **SETTINGS)

    assert [finding.count for finding in kit.assert_repaired(build, device)] == [STEPS - LATE]


@pytest.mark.parametrize("now", ["lambda m, x: x * x", "def (", ""])
def test_code_whose_file_has_changed_stays_watched(now, device, tmp_path):
    (path := tmp_path / "edited.py").write_text("body = lambda m, x: x * x.cpu()\n")
    body = runpy.run_path(str(path))["body"]
    path.write_text(f"body = {now}\n")
    assert len(kit.assert_repaired(builder(body), device)) == 1


def test_trust_keeps_no_replaced_tensor_alive(device):
    def replace(layer):
        old = weakref.ref(layer.plain)
        layer.plain = ramp(device)
        gc.collect()
        survivors.append(old())

    survivors = []
    builder(CONFINED["own_state"], replace)(device, [DevicePlacementCallback()]).train()
    assert survivors == [None]


def test_the_debug_log_says_why_code_stays_watched(simulated_device, caplog):
    class Shifted(kit.Scaled):
        def forward(self, x):
            return self.inner(x) + torch.zeros(())

    model = kit.llama()
    model.model.norm = Shifted(model.model.norm)
    with caplog.at_level("DEBUG", "trainer_plugins"):
        kit.trainer(simulated_device, model=model, callbacks=[DevicePlacementCallback()]).train()
    assert "Shifted stays watched: " in caplog.text
