"""The sweep's calls: each sample, with its tensors on each device and in each dtype."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

# Their samples name a device, or have arbitrary values.
LEFT_OUT = (
    *("jiterator", "sparse", "empty", "new_empty", "resize", "as_strided", "to", "torch.ops"),
    *("_batch_norm_with", "_softmax_backward", "_unsafe", "native_dropout_backward"),
    *("__getitem__", "nn.functional.linear_cross_entropy"),
)
# Without a vendor's library, these can only say which dtypes they refuse.
SOLVERS = ("cholesky", "lu", "svd", "pca", "ormqr", "geqrf", "qr", "pinverse", "linalg")
KEPT = ("topk", *(f"linalg.{n}" for n in ("norm", "vector_norm", "cross", "vecdot", "multi_dot")))
KIND = getattr(torch.accelerator.current_accelerator(), "type", "cuda")  # of the device at hand
DTYPES = (torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.bool)


class Sample(NamedTuple):
    shape: str  # "t" for each tensor with dimensions, and "s" for each without
    leaves: list[Any]
    spec: Any

    def arguments(self, convert):
        leaves = [convert(x) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        return tree_unflatten(leaves, self.spec)


class Question(NamedTuple):
    topic: str  # "device", "dtype" or "autocast"
    name: str
    label: str
    function: Callable[..., Any]
    sample: Sample
    places: str  # for each tensor, "h" for the host or the index of a device
    dtypes: list[torch.dtype | None]

    @property
    def key(self):
        return f"{self.topic} {self.name} {self.sample.shape} {self.label}"

    def on_one_device(self):
        places = "0" * len(self.places)
        plain = [None] * len(places)
        return self._replace(topic="device", label=places, places=places, dtypes=plain)

    def ask(self, device_type):
        moves = zip(self.places, self.dtypes, strict=True)

        def move(tensor):
            place, dtype = next(moves)
            dtype = dtype if dtype and tensor.is_floating_point() else tensor.dtype
            device = "cpu" if place == "h" else f"{device_type}:{place}"
            return tensor.to(dtype, copy=True).to(device)

        args, kwargs = self.sample.arguments(move)
        torch.manual_seed(0)
        with torch.autocast(device_type, torch.bfloat16, enabled=self.topic == "autocast"):
            return self.function(*args, **kwargs)

    def verdict(self, device_type):
        try:
            result = self.ask(device_type)
        except Exception as error:
            return f"refused: {(str(error) or type(error).__name__).splitlines()[0][:160]}"
        first = next((t for t in tree_leaves(result) if isinstance(t, torch.Tensor)), None)
        return "ok" if first is None else f"ok {str(first.dtype).removeprefix('torch.')}"


def operators(chosen=(), left_out=LEFT_OUT + SOLVERS):
    for info in op_db:
        name = ".".join(filter(None, (info.name, info.variant_test_name)))
        is_left_out = name.startswith(left_out) and not name.startswith(KEPT)
        if not is_left_out and (not chosen or info.name in chosen):
            yield name, info


def samples(info, limit=4):
    """Samples that differ in which operands they have, and in which of those are 0-dim."""
    found = {}
    dtype = torch.float32 if torch.float32 in info.supported_dtypes("cpu") else torch.int64
    if dtype not in info.supported_dtypes("cpu"):
        return []
    torch.manual_seed(0)
    for sample in itertools.islice(info.sample_inputs("cpu", dtype), 62):
        leaves, spec = tree_flatten(((sample.input, *sample.args), sample.kwargs))
        tensors = [t for t in leaves if isinstance(t, torch.Tensor)]
        shape = "".join("t" if t.dim() else "s" for t in tensors)
        is_dense = all(t.numel() and t.layout == torch.strided for t in tensors)
        if is_dense and 0 < len(tensors) <= 6 and "device" not in sample.kwargs:
            found.setdefault(shape, Sample(shape, leaves, spec))
        if len(found) == limit:
            break
    return list(found.values())


def questions(chosen=()):
    for name, info in operators(chosen):
        for number, sample in enumerate(samples(info)):
            yield from _about_devices(name, info, sample)
            if number == 0:
                yield from _about_dtypes(name, info, sample)


def _about_devices(name, info, sample):
    n = len(sample.shape)
    placements = {"0" * n}
    for i in range(n if n > 1 else 0):
        placements |= {rest * i + one + rest * (n - i - 1) for rest, one in ("0h", "h0", "01")}
    for suffix, function in (("", info.op), ("_", info.inplace_variant)):
        for places in sorted(placements) if function else ():
            yield Question("device", name + suffix, places, function, sample, places, [None] * n)


def _about_dtypes(name, info, sample):
    n = len(sample.shape)
    mixes = {str(dtype).removeprefix("torch."): [dtype] * n for dtype in DTYPES}
    for i in range(n if n > 1 else 0):
        mixes[f"bfloat16@{i}"] = [torch.bfloat16 if j == i else None for j in range(n)]
    for label, dtypes in mixes.items():
        for topic in ("dtype", "autocast") if label.startswith("bfloat16") else ("dtype",):
            yield Question(topic, name, label, info.op, sample, "0" * n, dtypes)
    yield Question("autocast", name, "float32", info.op, sample, "0" * n, [None] * n)
