"""Records what one forward and backward pass computes, module by module."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainer_plugins._core.foreign import Method
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.torch_compat import (
    COMPILED_CHILD,
    children_of,
    plain_name,
)

Step = Callable[[nn.Module, Any], Any]


def unwrapped(model: nn.Module) -> nn.Module:
    model = getattr(model, COMPILED_CHILD, model)
    is_replicated = isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel)
    return unwrapped(model.module) if is_replicated else model  # type: ignore[arg-type]


def gradient_of(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


def _tensors(value: object) -> list[Tensor]:
    if isinstance(value, Mapping):
        value = list(value.values())
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if isinstance(item, Tensor)]


@dataclasses.dataclass
class Routing:
    """One mixture-of-experts block's choice."""

    given: Tensor | None = None  # the ids that its experts received
    weights: Tensor | None = None
    from_logits: Tensor | None = None  # the router's top k, for blocks that hand on no global ids


@dataclasses.dataclass
class Trace:
    """Holds what one model has computed on one batch. `Trace.of` runs the model under hooks."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    embedding_gradient: Tensor | None = None
    outputs: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # in order of finishing
    routing: dict[str, Routing] = dataclasses.field(default_factory=dict)
    gradients: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    _is_watching: bool = False

    @classmethod
    def of(
        cls,
        model: nn.Module,
        batch: Any,
        step: Step,
        after_backward: Callable[[nn.Module], object] | None,
    ) -> "Trace":
        trace, core = cls(), unwrapped(model)
        model.zero_grad(set_to_none=True)
        with torch.enable_grad():
            with Patches() as patches:  # off again before backward, which may recompute
                trace._listen(core, patches)
                trace._read(step(model, batch))
            trace.loss.backward()  # type: ignore[union-attr]
        if after_backward is not None:
            after_backward(model)
        for name, parameter in core.named_parameters():
            if parameter.requires_grad:  # with zeros for None, so that all ranks gather alike
                trace.gradients[plain_name(name)] = gradient_of(parameter)
        model.zero_grad(set_to_none=True)
        return trace

    def _read(self, result: object) -> None:
        if isinstance(result, Mapping):
            self.loss, self.logits = result.get("loss"), result.get("logits")
        elif isinstance(result, tuple):
            self.loss, self.logits = (*result, None)[:2]
        elif isinstance(result, Tensor):
            self.loss = result
        if not isinstance(self.loss, Tensor) or self.loss.numel() != 1:
            raise ValueError(
                "The step gave no scalar loss. Put labels in the batch, or pass "
                "step=lambda model, batch: ... that returns the loss, or (loss, logits)."
            )

    def _listen(self, model: nn.Module, patches: Patches) -> None:
        def after(module: nn.Module, hook: Method, *args: object) -> None:
            patches.on_undo(module.register_forward_hook(functools.partial(hook, *args)).remove)

        if (embedding := _input_embedding(model)) is not None:
            after(embedding, self._watch_embedding)
        for name, module in model.named_modules():
            name = plain_name(name)
            after(module, self._keep_output, name)
            router = children_of(module).get("gate") or children_of(module).get("router")
            if router is not None and (experts := children_of(module).get("experts")) is not None:
                routing = self.routing[name] = Routing()
                top_k = getattr(router, "top_k", None) or getattr(module, "top_k", None)
                after(router, _keep_top_k, routing, top_k)
                hook = functools.partial(_keep_given, routing)
                patches.on_undo(experts.register_forward_pre_hook(hook, with_kwargs=True).remove)

    def _keep_output(self, name: str, module: nn.Module, args: object, output: Tensor) -> None:
        # Not a loss, which differs from rank to rank.
        if (tensors := [t for t in _tensors(output) if t.dim()]) and name not in self.outputs:
            self.outputs[name] = tensors[0].detach().clone()

    def _watch_embedding(self, module: nn.Module, args: object, output: Tensor) -> object:
        if not isinstance(output, Tensor) or self._is_watching:
            return None
        self._is_watching = True  # the first call: a decoder may share the table
        if not output.requires_grad:  # frozen, as under LoRA
            output = output.detach().requires_grad_().clone()
        output.register_hook(lambda gradient: setattr(self, "embedding_gradient", gradient.clone()))
        return output


def _input_embedding(model: Any) -> nn.Module | None:
    if hasattr(model, "get_input_embeddings"):
        with contextlib.suppress(NotImplementedError):  # transformers' way to say "has none"
            return model.get_input_embeddings()
    return next((part for part in model.modules() if isinstance(part, nn.Embedding)), None)


def _keep_top_k(
    routing: Routing, top_k: int | None, module: nn.Module, args: object, output: Tensor
) -> None:
    tensors = [tensor.detach() for tensor in _tensors(output)]
    scores = [t for t in tensors if t.is_floating_point() and top_k and t.shape[-1] > top_k]
    ids = [t for t in tensors if not t.is_floating_point()]
    if scores or ids:
        routing.from_logits = scores[0].topk(top_k).indices if scores else ids[0]  # type: ignore[arg-type]


def _keep_given(routing: Routing, module: nn.Module, args: Any, kwargs: Any) -> None:
    for tensor in _tensors([*args[1:], *kwargs.values()]):
        field = "weights" if tensor.is_floating_point() else "given"
        setattr(routing, field, tensor.detach().clone())
