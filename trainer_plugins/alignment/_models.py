"""Compares a parallel model with its baseline over one forward and backward pass."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainer_plugins._placement.batch.placement import place, with_items

from ._ranks import Ranks
from ._tensors import difference, whole
from ._trace import Routing, Step, Trace

_MAX_GRADIENTS_SHOWN = 5


def assert_models_aligned(
    baseline: nn.Module,
    parallel: nn.Module,
    batch: Any,
    *,
    split_dim: int | None = None,
    step: Step | None = None,
    parallel_step: Step | None = None,
    after_backward: Callable[[nn.Module], object] | None = None,
    rtol: float = 1e-3,
    atol: float = 1e-4,
    timeout: float = 120,
) -> None:
    """Run one forward and backward pass of both models, and raise on all ranks if they differ.

    Compares the logits, the loss, each parameter's gradient, the gradient of the input embeddings
    and each mixture-of-experts block's choice, and names the first module that diverges. Every
    rank calls it with the same whole batch. Turn dropout off first. Gradients are cleared.

    Args:
        split_dim: The dimension of which each rank takes an equal part: 0 for data parallelism,
            1 for a sequence split. It applies to each tensor in the batch's mappings, lists and
            tuples, unless that has size 1 there. Losses and gradients then count as averaged.
        step: `step(model, batch)` returns a model output, a loss or `(loss, logits)`.
            The default is `model(**batch)`.
        parallel_step: Replaces `step` for the parallel model. It gets the whole batch to split.
        after_backward: Called with the parallel model, to reduce gradients by hand.
        timeout: Seconds that a rank waits for the others between phases.
    """
    step = step or (lambda model, inputs: model(**inputs))
    with Ranks(timeout) as ranks:
        comparison = _Comparison(ranks, batch, split_dim, rtol, atol)
        own_batch = batch if parallel_step else ranks.together(comparison.own_batch)
        expected = ranks.together(
            lambda: Trace.of(baseline, _placed_for(baseline, batch), step, None)
        )
        actual = ranks.together(
            lambda: Trace.of(
                parallel, _placed_for(parallel, own_batch), parallel_step or step, after_backward
            )
        )
        losses = torch.tensor(ranks.gather(whole(actual.loss).item()))
        actual.loss = losses[ranks.own] if split_dim is None else losses.mean()
        problems = ranks.together(lambda: comparison.problems(actual, expected))
        lines = ranks.gather([f"[rank{ranks.own}] {problem}" for problem in problems])
    if any(lines):
        raise AssertionError("\n".join(itertools.chain.from_iterable(lines)))


def _placed_for(model: nn.Module, batch: object) -> object:
    return place(batch, next(model.parameters()).device)


def _map_tensors(function: Callable[[Tensor], object], value: object) -> object:
    """Unlike torch's `tree_map`, this opens any mapping, such as a tokenizer's output."""
    if isinstance(value, Mapping):
        return with_items(value, {key: _map_tensors(function, v) for key, v in value.items()})
    if isinstance(value, list | tuple):
        return with_items(value, [_map_tensors(function, item) for item in value])
    return function(value) if isinstance(value, Tensor) else value


class _Comparison:
    """Compares this rank's trace with its part of the baseline's, and words each difference."""

    def __init__(
        self,
        ranks: Ranks,
        batch: object,
        split_dim: int | None,
        rtol: float,
        atol: float,
    ) -> None:
        self._ranks, self._batch, self._split_dim = ranks, batch, split_dim
        self._rtol, self._atol = rtol, atol
        self._shapes: list[torch.Size] = []
        _map_tensors(lambda tensor: self._shapes.append(tensor.shape), batch)
        self._token_grid = next((shape[:2] for shape in self._shapes if len(shape) > 1), None)

    def own_batch(self) -> object:
        dim, count = self._split_dim, self._ranks.count
        if dim is None or count == 1:
            return self._batch

        def is_split(shape: torch.Size) -> bool:
            return len(shape) > dim and shape[dim] > 1  # A size of 1 is broadcast.

        if not (shapes := list(filter(is_split, self._shapes))):
            raise ValueError(
                f"No tensor of the batch can be split along dimension {dim}, so the ranks would "
                "all run the same. Pass a larger batch, or parallel_step."
            )
        if uneven := [list(shape) for shape in shapes if shape[dim] % count]:
            raise ValueError(
                f"A tensor of the batch has shape {uneven[0]}, which {count} ranks cannot split "
                f"evenly along dimension {dim}. Pad it, or pass parallel_step."
            )
        return _map_tensors(
            lambda t: self._own_part(t, dim) if is_split(t.shape) else t, self._batch
        )

    def _own_part(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor.chunk(self._ranks.count, dim)[self._ranks.own].contiguous()

    def _matching_part(self, expected: Tensor, shape: torch.Size) -> Tensor:
        """The part of a baseline tensor that this rank holds, going by its shape."""
        if expected.dim() != len(shape) or expected.shape == shape:
            return expected
        grid = self._token_grid
        if self._split_dim == 1 and grid and len(expected) == grid.numel() != shape[0]:
            return self._own_part(expected.unflatten(0, grid), 1).flatten(0, 1)
        for dim, size in enumerate(shape):
            if size * self._ranks.count == expected.shape[dim]:
                return self._own_part(expected, dim)
        return expected

    def _compare(
        self, name: str, actual: object, expected: object, *, is_gradient: bool = False
    ) -> str | None:
        actual, expected = whole(actual), whole(expected)
        if actual is not None and expected is not None:
            expected = self._matching_part(expected, actual.shape)
        return difference(name, actual, expected, self._rtol, self._atol, is_gradient)

    def problems(self, actual: Trace, expected: Trace) -> list[str]:
        """No comparison is skipped on a failure: gathering a DTensor takes all ranks."""
        routes = {
            name: self._compare(
                f"selected experts of {name}", *_choices(actual.routing.get(name), routing)
            )
            for name, routing in expected.routing.items()
        }
        forward = [*routes.values(), self._compare("logits", actual.logits, expected.logits)]
        first = self._first_divergence(actual, expected, routes)
        loss = self._compare("loss", actual.loss.reshape(()), expected.loss.reshape(()))  # type: ignore[union-attr]

        embedding = actual.embedding_gradient
        if embedding is not None and self._split_dim is not None:
            embedding = embedding / self._ranks.count  # the average that parameters get
        embedded = self._compare(
            "input embedding gradient", embedding, expected.embedding_gradient, is_gradient=True
        )
        gradients = dict(self._gradient_problems(actual, expected))
        shown = list(gradients.values())[:_MAX_GRADIENTS_SHOWN]
        if len(gradients) > len(shown):
            shown.append(
                f"{len(gradients)} of {len(expected.gradients)} parameter gradients differ"
            )

        heading = None
        if any(forward) or (first and expected.logits is None and loss):
            heading = first and f"first module that diverges: {first}"
        elif loss:
            heading = "the forward pass agrees, so the fault is in the loss or its labels"
        elif gradients:
            module = next(iter(gradients)).rpartition(".")[0]
            heading = f"first module that diverges, in backward: {module or 'the model itself'}"
        return list(filter(None, [heading, *forward, loss, embedded, *shown]))

    def _gradient_problems(self, actual: Trace, expected: Trace) -> Iterator[tuple[str, str]]:
        """From the last module to finish to the first, as backward goes."""
        order = {name: position for position, name in enumerate(expected.outputs)}
        names = dict.fromkeys([*expected.gradients, *actual.gradients])
        for name in sorted(names, key=lambda name: -order.get(name.rpartition(".")[0], -1)):
            pair = actual.gradients.get(name), expected.gradients.get(name)
            if problem := self._compare(f"gradient of {name}", *pair, is_gradient=True):
                yield name, problem

    def _first_divergence(
        self, actual: Trace, expected: Trace, routes: dict[str, str | None]
    ) -> str | None:
        diverges = {}
        for name, output in expected.outputs.items():
            if (own := whole(actual.outputs.get(name))) is not None:
                part = self._matching_part(output, own.shape)
                if part.shape == own.shape:
                    diverges[name] = bool(
                        routes.get(name) or difference(name, own, part, self._rtol, self._atol)
                    )
        # Inside a block that agrees, a module differs only in its layout: a partial sum, say.
        for name in filter(diverges.get, diverges):
            enclosing = itertools.accumulate(name.split("."), "{}.{}".format)
            if all(diverges.get(block, True) for block in enclosing):
                return name or "the model itself"
        return None


def _choices(actual: Routing | None, expected: Routing) -> tuple[Tensor | None, Tensor | None]:
    actual = actual or Routing()
    # Some expert parallelism renumbers the ids for each rank, and zeroes other ranks' weights.
    is_renumbered = actual.weights is not None and bool((actual.weights == 0).any())
    if actual.given is None or expected.given is None or is_renumbered:
        pair = actual.from_logits, expected.from_logits
    else:
        pair = actual.given, expected.given
    first, second = (ids if ids is None else whole(ids).sort(-1).values for ids in pair)
    return first, second
