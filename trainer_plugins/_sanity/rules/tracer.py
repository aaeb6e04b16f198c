"""Finds the operation at which NaN or infinity began. It is slow, so only `check` uses it."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainer_plugins._core.findings.site import Site
from trainer_plugins._core.torch_compat import tensors_in

from .values import inspecting, not_finite, own_part

_ORIGIN = "_trainer_plugins_origin"  # on a tensor that is not finite
_FIXES = {
    "sqrt pow norm linalg_norm linalg_vector_norm std cdist acos asin": (
        "its slope is infinite at the edge of its range: add a small epsilon inside it, or clamp"
    ),
    "log log2 log10 log1p xlogy": "clamp its input above 0, or use log_softmax or logsigmoid",
    "div truediv rdiv rtruediv mean cross_entropy nll_loss": (
        "it divides by 0 or averages over nothing, as in a batch with no target: clamp the count"
    ),
    "softmax log_softmax scaled_dot_product_attention": (
        "a whole row is masked with -inf: keep one position, or mask with torch.finfo(dtype).min"
    ),
}
_GIVEN = "got a value that is not finite, from the batch or the first weights"
_OVERFLOW = "keep its values in range: compute it in float32 or bfloat16, or lower the rate"


class FirstBadValue(NamedTuple):
    """`words` says how the operation at `site` made a value that is not finite."""

    site: Site
    operation: str
    words: str

    @property
    def fix(self) -> str:
        if self.words.endswith(_GIVEN):
            return "correct the data, or initialise them"
        fixes = (fix for names, fix in _FIXES.items() if self.operation in names.split())
        return next(fixes, _OVERFLOW)


class Tracer(TorchFunctionMode):
    """Follows NaN and infinity forward to the loss, and then looks at each backward node."""

    def __init__(self) -> None:
        self.origin: FirstBadValue | None = None
        self._latest: FirstBadValue | None = None  # for a tensor that has lost its mark

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        name = getattr(func, "__name__", "").strip("_")
        if name == "backward":
            self.origin = self.origin or self._origin_of(tensors_in(args[:1]))
        result = func(*args, **kwargs or {})
        # An optimizer's own arithmetic is judged by the weights that it leaves.
        is_left_out = name in ("get", "set", "backward") or "empty" in name or "foreach" in name
        # Without a graph nothing reaches a gradient, and torch refuses some views' grad_fn.
        if self.origin is None and not is_left_out and torch.is_grad_enabled():
            with inspecting():
                self._inspect(name, tensors_in((args, kwargs)), tensors_in(result))
        return result

    def _origin_of(self, tensors: list[Tensor]) -> FirstBadValue | None:
        with inspecting():
            bad = not_finite(tensors)
        return getattr(bad[0], _ORIGIN, self._latest) if bad else None

    def _inspect(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        outputs = [t for t in outputs if t.layout == torch.strided and not t.is_nested]
        site = Site.of_caller()
        nodes: set[Any] = {output.grad_fn for output in outputs}
        for node in nodes - {None}:
            if _ORIGIN not in node.metadata:
                node.metadata[_ORIGIN] = None
                words = f"the gradient of {name}() is the first that is not finite"
                origin = FirstBadValue(site, name, words)
                self._watch_nodes(node, {t.grad_fn for t in inputs}, origin)
        for output in not_finite(outputs):
            value = "NaN" if own_part(output).isnan().any() else "infinity"
            others = not_finite(t for t in inputs if t is not output or hasattr(t, _ORIGIN))
            # An infinity may be a mask, so the operation that turns one into NaN is the first.
            sources = [t for t in others if value == "infinity" or own_part(t).isnan().any()]
            if sources:
                origin = getattr(sources[0], _ORIGIN, self._latest)  # type: ignore[assignment]
                if origin is None and sources[0].grad_fn is None:
                    origin = FirstBadValue(site, name, f"{name}() {_GIVEN}")
            else:
                earlier = next((getattr(t, _ORIGIN) for t in others if hasattr(t, _ORIGIN)), None)
                after = f", from an infinity that began at {earlier.site.place}" if earlier else ""
                origin = FirstBadValue(site, name, f"{name}() made the first {value}{after}")
            self._latest = origin
            setattr(output, _ORIGIN, origin)

    def _watch_nodes(self, last: Any, before: set[Any], origin: FirstBadValue) -> None:
        """Hooks each node that one call has added to the graph."""
        pending = [last]
        for node in pending:
            node.register_hook(functools.partial(self._after_node, origin))
            for following, _ in node.next_functions:
                is_new = following is not None and following not in before
                is_inner = is_new and not hasattr(following, "variable")
                if is_inner and _ORIGIN not in following.metadata:
                    following.metadata[_ORIGIN] = None
                    pending.append(following)

    def _after_node(
        self, origin: FirstBadValue, made: tuple[Tensor, ...], given: tuple[Tensor, ...]
    ) -> None:
        with inspecting():
            if self.origin is None and not_finite(made) and not not_finite(given):
                self.origin = origin
