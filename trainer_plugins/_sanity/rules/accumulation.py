"""Finds a mean loss that nobody divides, and that so grows with accumulation and ranks.

`Trainer` leaves the division to any `compute_loss`, or model with `**kwargs`, that is handed
`num_items_in_batch`. We watch one training step's torch calls up to its backward pass. The loss is
undivided if no call took that tensor, and none divided by the number of accumulation steps.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainer_plugins._core.findings.site import Site
from trainer_plugins._core.frames import is_stock, package_of
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.torch_compat import tensors_in

from .rule import Rule, Run, base_model_of, is_compiled

_DIVISIONS = {"div", "divide", "truediv", "itruediv", "true_divide"}
_PRODUCTS = {"mul", "imul", "rmul"}


class _LossArithmetic(TorchFunctionMode):
    """Notes what is done to the count of items, and by which numbers a loss is scaled."""

    def __init__(self, items: Tensor) -> None:
        self._items = items
        self.has_used_the_items = self.has_averaged = False
        self.divisors: list[float] = []  # A product with 0.25 counts as a division by 4.
        self.factors: list[float] = []

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").strip("_")
        result = func(*args, **kwargs)
        if name == "get" or torch.compiler.is_compiling():  # To read a device is no use.
            return result
        tensors = tensors_in((args, kwargs))
        self.has_used_the_items |= any(tensor is self._items for tensor in tensors)
        if not isinstance(result, Tensor):
            return result
        numbers = [arg for arg in args if type(arg) in (int, float) and arg > 0]
        if result.dim() == 0:
            is_a_sum = "sum" in name or kwargs.get("reduction") == "sum"
            is_a_reduction = any(tensor.dim() for tensor in tensors) and not is_a_sum
            is_a_division = name in _DIVISIONS and numbers != [1]
            self.has_averaged |= result.requires_grad and (is_a_reduction or is_a_division)
            self.factors += numbers if name in _PRODUCTS and result.requires_grad else []
        # A model divides its activations too, but the losses of single tokens have few dimensions.
        may_be_a_loss = result.dim() == 0 or (result.dim() <= 2 and result.requires_grad)
        if may_be_a_loss and name in _DIVISIONS:
            self.divisors += numbers
        elif may_be_a_loss and name in _PRODUCTS:
            self.divisors += [1 / n if result.is_floating_point() else n for n in numbers]
        return result


class Accumulation(Rule):
    """Looks at the first pass of a trainer's run."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._arithmetic: _LossArithmetic | None = None

    def on_count_of_items(self, patches: Patches, items: object) -> None:
        trainer = self.run.trainer
        if self.run.batches > 1 or not isinstance(items, Tensor) or is_compiled(trainer):
            return
        # Other code in these may divide by a count of its own, or scale the gradients.
        steps = type(trainer).training_step, type(trainer).get_batch_samples
        is_opted_out = isinstance(trainer.compute_loss_func, str)  # as TRL's trainers do
        may_grow = trainer.args.gradient_accumulation_steps * trainer.args.world_size > 1
        if may_grow and all(map(is_stock, steps)) and not is_opted_out:
            self._arithmetic = patches.enter(_LossArithmetic(items))

    def before_backward(self, roots: list[Tensor]) -> None:
        seen, self._arithmetic = self._arithmetic, None
        if seen is None or seen.has_used_the_items or not seen.has_averaged:
            return
        trainer, written = self.run.trainer, self.run.context.accumulation_steps(self.run.trainer)
        counts = {written, getattr(trainer, "current_gradient_accumulation_steps", written)}
        counts = {*counts, trainer.args.gradient_accumulation_steps} - {1}
        divisors = [round(divisor, 6) for divisor in seen.divisors if divisor > 1]
        is_divided = any(divisor % count == 0 for divisor in divisors for count in counts)
        ranks = trainer.args.world_size if trainer.args.world_size in seen.factors else 1
        self._judge(1 if is_divided else written, ranks)

    def _judge(self, steps: int, ranks: int) -> None:
        if steps * ranks == 1:
            return
        counts = {"accumulation steps": steps, "ranks": ranks}
        sources = [f"{count} {what}" for what, count in counts.items() if count > 1]
        problem = (
            "the loss is a mean that is never divided: Trainer leaves that to the code that gets "
            f"num_items_in_batch, and nothing has read it. With {' and '.join(sources)}, the "
            f"logged loss and the gradient are {steps * ranks} times too large. Adam's steps "
            "hardly change, but max_grad_norm clips that much sooner, and SGD's steps grow"
        )
        trainer = self.run.trainer
        fix = "divide a summed loss by num_items_in_batch"
        if trainer.compute_loss_func is None:
            fix = f"set trainer.model_accepts_loss_kwargs = False, or {fix}"
        forward = base_model_of(trainer).forward
        code = filter(None, [trainer.compute_loss_func, trainer.compute_loss, forward])
        own = (site for site in map(Site.of_definition, code) if package_of(site.file) is None)
        self._report(next(own, None), problem, fix)

    def _report(self, users_code: Site | None, problem: str, fix: str) -> None:
        if users_code is None:
            self.run.context.note(f"{problem}. To mend it, {fix}")
        else:
            self.run.find(users_code, "undivided loss", problem, fix)
