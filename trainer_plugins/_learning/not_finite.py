"""Weights that a step has made NaN or infinite, and the operation at which that began."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from .. import _peers
from .._base.foreign import Method
from .._findings.finding import NOT_FINITE, UNTRACED
from .._findings.site import Site
from .._torch_compat import tensors_in
from .subject import Run, Subject, looking, own_part, parameters_of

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


class Origin(NamedTuple):
    """`words` says how the operation at `site` made a value that is not finite."""

    site: Site
    operation: str
    words: str


class NotFinite(Subject):
    """A healthy run is not traced. A trainer's doomed step runs again, and then is."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._from_the_start: dict[int, set[int]] = {}  # by optimizer: parameters such as masks
        self._passes: list[Callable[[], object]] = []  # of the current step
        self._steps, self.is_replaying = 0, False
        self._is_anothers = False  # to report, since that rank has seen where it began
        self.tracer: Tracer | None = None

    @property
    def _is_on(self) -> bool:
        return self.run.setting.has_real_values() and not any(
            map(self.run.has_found, (NOT_FINITE, UNTRACED))
        )

    def remember(
        self, step: Method, model: nn.Module, inputs: object, args: Any, kwargs: Any
    ) -> None:
        self._passes.append(functools.partial(step, model, copy.copy(inputs), *args, **kwargs))

    def trace_if_doomed(self, optimizer: Optimizer) -> None:
        """Gradients that are not finite will reach the weights, unless a scaler skips the step."""
        trainer, passes = self.run.trainer, self._passes
        if not (passes and self._is_on) or getattr(trainer, "is_deepspeed_enabled", False):
            return
        self._passes = []
        with looking():
            is_doomed = bool(not_finite([p.grad for p in parameters_of(optimizer)]))
            is_doomed = is_doomed and not getattr(optimizer, "found_inf", False)
        if any(_peers.share(f"{self.run.key}/doomed/{self._steps}", is_doomed, with_all=True)):
            self.tracer, self.is_replaying = Tracer(), True
            try:
                with self.tracer, torch.enable_grad():
                    for replay in passes:
                        replay()
            finally:
                self.is_replaying = False
            has_it = self.tracer.origin is not None
            finders = _peers.share(f"{self.run.key}/origin/{self._steps}", has_it, with_all=True)
            self._is_anothers = any(finders) and not has_it

    def before_step(self, optimizer: Optimizer) -> None:
        if self._is_on and id(optimizer) not in self._from_the_start:
            self._from_the_start[id(optimizer)] = set(map(id, not_finite(parameters_of(optimizer))))

    def after_step(self, optimizer: Optimizer) -> None:
        self._steps, self._passes = self._steps + 1, []
        if not self._is_on or self._is_anothers:
            return
        known = self._from_the_start.get(id(optimizer), ())
        if spoilt := [p for p in not_finite(parameters_of(optimizer)) if id(p) not in known]:
            self._report(spoilt)
        elif self.tracer is not None:
            self.tracer.origin = None

    def _report(self, spoilt: list[Tensor]) -> None:
        origin, site, test = self.tracer and self.tracer.origin, Site.of_caller(), NOT_FINITE
        if origin:
            fixes = (fix for names, fix in _FIXES.items() if origin.operation in names.split())
            site, cause, fix = origin.site, origin.words, next(fixes, _OVERFLOW)
            fix = "correct the data, or initialise them" if origin.words.endswith(_GIVEN) else fix
        elif not_finite([parameter.grad for parameter in spoilt]):
            test, cause = UNTRACED, "a gradient was not finite before it"
            fix = "find the operation with torch.autograd.set_detect_anomaly(True)"
        elif spoilt[0].dtype == torch.float16:
            cause = "the gradients were finite, and the optimizer's arithmetic in float16 was not"
            fix = "keep the trained weights in float32, or use bfloat16"
        else:
            cause, fix = "the gradients were finite, and the update was not", "lower the rate"
        self.run.find(
            site,
            test,
            f"after a step, NaN or infinity is in {self.run.name_some(spoilt)}: {cause}",
            fix,
            f"parameter {self.run.names_of(spoilt[:1])[0]}",
        )


def not_finite(tensors: Any) -> list[Tensor]:
    """With one wait for each device. A sum is finite only if every element is."""
    by_device: dict[torch.device, list[tuple[Tensor, Tensor]]] = {}
    for tensor in tensors:
        if tensor is not None and tensor.is_floating_point() and not tensor.is_meta:
            part = own_part(tensor)
            wide = torch.float32 if part.dtype == torch.float16 else None
            by_device.setdefault(part.device, []).append((tensor, part.sum(dtype=wide)))
    suspects = []
    for pairs in by_device.values():
        are_finite = torch.stack([total for _, total in pairs]).isfinite().tolist()
        suspects += [
            tensor for (tensor, _), is_so in zip(pairs, are_finite, strict=True) if not is_so
        ]
    return [tensor for tensor in suspects if not own_part(tensor).isfinite().all()]


class Tracer(TorchFunctionMode):
    """Follows NaN and infinity forward to the loss, and then looks at each backward node."""

    def __init__(self) -> None:
        self.origin: Origin | None = None
        self._latest: Origin | None = None  # for a tensor that has lost its mark

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        name = getattr(func, "__name__", "").strip("_")
        if name == "backward":
            self.origin = self.origin or self._origin_of(tensors_in(args[:1]))
        result = func(*args, **kwargs or {})
        # An optimizer's own arithmetic is judged by the weights that it leaves.
        is_left_out = name in ("get", "set", "backward") or "empty" in name or "foreach" in name
        if self.origin is None and not is_left_out:
            with looking():
                self._inspect(name, tensors_in((args, kwargs)), tensors_in(result))
        return result

    def _origin_of(self, tensors: list[Tensor]) -> Origin | None:
        with looking():
            bad = not_finite(tensors)
        return getattr(bad[0], _ORIGIN, self._latest) if bad else None

    def _inspect(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        outputs = [t for t in outputs if t.layout == torch.strided and not t.is_nested]
        site = Site.of_caller()
        nodes: set[Any] = {output.grad_fn for output in outputs}
        for node in nodes - {None}:
            if _ORIGIN not in node.metadata:
                node.metadata[_ORIGIN] = None
                origin = Origin(
                    site, name, f"the gradient of {name}() is the first that is not finite"
                )
                self._watch_nodes(node, {t.grad_fn for t in inputs}, origin)
        for output in not_finite(outputs):
            value = "NaN" if own_part(output).isnan().any() else "infinity"
            others = not_finite(t for t in inputs if t is not output or hasattr(t, _ORIGIN))
            # An infinity may be a mask, so the operation that turns one into NaN is the first.
            sources = [t for t in others if value == "infinity" or own_part(t).isnan().any()]
            if sources:
                is_given = sources[0].grad_fn is None and self._latest is None
                given = Origin(site, name, f"{name}() {_GIVEN}") if is_given else self._latest
                origin = getattr(sources[0], _ORIGIN, given)  # type: ignore[assignment]
            else:
                earlier = next((getattr(t, _ORIGIN) for t in others if hasattr(t, _ORIGIN)), None)
                after = f", from an infinity that began at {earlier.site.place}" if earlier else ""
                origin = Origin(site, name, f"{name}() made the first {value}{after}")
            self._latest = origin
            setattr(output, _ORIGIN, origin)

    def _watch_nodes(self, last: Any, before: set[Any], origin: Origin) -> None:
        """All that one call has added to the graph."""
        pending = [last]
        for node in pending:
            node.register_hook(functools.partial(self._after_node, origin))
            for following, _ in node.next_functions:
                is_new = following is not None and following not in before
                if (
                    is_new
                    and _ORIGIN not in following.metadata
                    and not hasattr(following, "variable")
                ):
                    following.metadata[_ORIGIN] = None
                    pending.append(following)

    def _after_node(
        self, origin: Origin, made: tuple[Tensor, ...], given: tuple[Tensor, ...]
    ) -> None:
        with looking():
            if self.origin is None and not_finite(made) and not not_finite(given):
                self.origin = origin
