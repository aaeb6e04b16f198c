"""Replaces a trainer's loss with a weighted one, normalised over the whole step and all ranks."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from trainer_plugins import losses
from trainer_plugins._core.foreign import Method, PreTrainedModel, Trainer
from trainer_plugins._core.frames import is_stock
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.torch_compat import COMPILED_CHILD
from trainer_plugins._core.weak import weak


class LossReduction:
    """Applies the `loss_reduction` option to one trainer.

    When the trainer fetches a step's batches, we sum their weights over all ranks. Each pass still
    runs the trainer's own `compute_loss`, and we build our loss from that pass's logits. The first
    batch also shows whether the model pairs labels with positions as we do.
    """

    def __init__(self, trainer: Trainer, reduction: str) -> None:
        self._trainer, self._reduction = weak(trainer), reduction
        self._step_total: torch.Tensor | None = None
        self._step_size = 1
        self._is_verified = False
        self._outputs: list[Any] = []
        self._unscaled: Patches | None = None
        self._require_supported_class()

    def install(self, patches: Patches) -> None:
        patches.wrap(self._trainer(), "get_batch_samples", self._get_batch_samples)
        patches.wrap(self._trainer(), "training_step", self._training_step)
        patches.wrap(self._trainer(), "compute_loss", self._compute_loss)

    def _refuse(self, cause: str) -> ValueError:
        return ValueError(
            f"loss_reduction={self._reduction!r} replaces the cross-entropy of Trainer or "
            f"SFTTrainer, but {cause}. Remove the option, or build the loss from "
            "trainer_plugins.losses."
        )

    def _require_supported_class(self) -> None:
        cls = self._trainer().__class__
        if not hasattr(cls, "get_batch_samples"):
            raise self._refuse(f"{cls.__name__} is not a Trainer of transformers 4.46 or later")
        author = next(base for base in cls.__mro__ if "compute_loss" in vars(base))
        if author.__name__ not in ("Trainer", "SFTTrainer") or not is_stock(author.compute_loss):
            raise self._refuse(f"{author.__name__} has a compute_loss of its own")

    def _require_supported_settings(self, inputs: Mapping[str, Any]) -> None:
        trainer, args = self._trainer(), self._trainer().args
        parallelism = getattr(trainer.accelerator, "parallelism_config", None)
        for is_present, cause in (
            (callable(trainer.compute_loss_func), "compute_loss_func is set"),
            (args.label_smoothing_factor, "label_smoothing_factor is set"),
            (getattr(args, "loss_type", None) == "dft", "loss_type is 'dft'"),
            (getattr(parallelism, "cp_enabled", False), "context parallelism is on"),
            (getattr(parallelism, "sp_enabled", False), "sequence parallelism is on"),
            (not (isinstance(inputs, Mapping) and "labels" in inputs), "the batch has no 'labels'"),
        ):
            if is_present:
                raise self._refuse(cause)
        if inputs["labels"].dim() != 2 or inputs["labels"].is_floating_point():
            raise self._refuse(
                f"labels of shape {list(inputs['labels'].shape)} are not one id a token"
            )

    def _model(self) -> PreTrainedModel:
        model = self._trainer().accelerator.unwrap_model(self._trainer().model)
        model = getattr(model, COMPILED_CHILD, model)
        return model.get_base_model() if hasattr(model, "get_base_model") else model

    def _predicts_next_token(self) -> bool:
        model = self._model()
        if not hasattr(model, "can_generate"):
            raise self._refuse(f"it cannot tell whether {type(model).__name__} shifts its labels")
        return model.can_generate() and not model.config.is_encoder_decoder

    def _targets(self, inputs: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        """The label that each position predicts, and its weight."""
        self._require_supported_settings(inputs)
        labels, bounds = inputs["labels"], None
        positions = inputs.get("position_ids")
        is_packed = positions is not None and inputs.get("attention_mask") is None
        if is_packed and positions.shape == labels.shape:  # type: ignore[union-attr]
            bounds = _sample_bounds(positions)  # type: ignore[arg-type]
        elif len(labels) == 1:
            bounds = inputs.get("cu_seq_lens_q", inputs.get("cu_seq_lens"))
        rows = labels if bounds is None else labels.flatten()
        if inputs.get("shift_labels") is not None:
            rows = inputs["shift_labels"].reshape(rows.shape)
        elif self._predicts_next_token():
            rows = losses.shift_labels(rows, bounds)
        weights = losses.token_weights(rows, bounds, self._reduction)
        return rows.view_as(labels), weights.view_as(labels)

    def _total(self, weights: list[torch.Tensor]) -> torch.Tensor:
        return losses.total_weight([w.to(self._trainer().args.device) for w in weights])

    def _get_batch_samples(self, original: Method, *args: object, **kwargs: object) -> Any:
        batches, items = original(*args, **kwargs)
        if batches:
            self._step_total = self._total([self._targets(batch)[1] for batch in batches])
            self._step_size = len(batches)
        return batches, items

    def _training_step(self, original: Method, *args: object, **kwargs: object) -> Any:
        with Patches() as self._unscaled:
            try:
                return original(*args, **kwargs)
            finally:
                self._unscaled = None

    def _capture(self, module: object, args: Any, output: Any) -> None:
        loss = None if self._is_verified else output.get("loss")
        # A copy, since the trainer scales the loss in place.
        self._outputs.append((output, loss.detach().clone() if torch.is_tensor(loss) else None))

    def _compute_loss(
        self, original: Method, model: PreTrainedModel, inputs: Any, *args: object, **kwargs: object
    ) -> Any:
        labels, weights = self._targets(inputs)
        # The trainer's own method still runs, for its metrics. Its forward pass serves us too.
        with Patches() as patches:
            patches.on_undo(self._outputs.clear)
            patches.on_undo(model.register_forward_hook(self._capture).remove)
            asks_for_logits = getattr(self._trainer().args, "loss_type", None) == "chunked_nll"
            if asks_for_logits:
                self._ask_for_logits(model, patches)
            result = original(model, inputs, *args, **kwargs)
            output, stock = self._outputs[0]
        logps, logits, auxiliary = map(output.get, ("log_probs", "logits", "aux_loss"))
        returned_outputs = result[1:] if isinstance(result, tuple) else None
        del result, output  # the stock loss holds a float32 copy of the logits

        if logps is not None:  # TRL's fused head, which drops the last position
            self._require_a_label_for_each(logps.shape, weights := weights[:, :-1])
        elif logits is not None:
            self._require_a_label_for_each(logits.shape[:-1], labels)
        else:
            raise self._refuse("the model returned no logits, as with a fused loss kernel")
        if stock is not None and not asks_for_logits:
            self._verify(stock, logps, logits, auxiliary, inputs, kwargs.get("num_items_in_batch"))
        logps = losses.token_logps(logits, labels) if logps is None else logps
        is_step = self._unscaled is not None and self._step_total is not None
        total = self._step_total if is_step else self._total([weights])
        loss = losses.normalize_loss(-logps * weights.to(logps.device), total)  # type: ignore[arg-type]
        if isinstance(auxiliary, torch.Tensor):
            share = self._auxiliary_coefficient() / (self._step_size if is_step else 1)
            loss = loss + share * auxiliary.mean().to(loss.device)
        if is_step:
            self._prevent_division_by_accumulation()
        loss = loss.to(self._trainer().args.device)
        return loss if returned_outputs is None else (loss, *returned_outputs)

    def _require_a_label_for_each(self, positions: torch.Size, labels: torch.Tensor) -> None:
        if positions != labels.shape:
            raise self._refuse(
                f"the model predicts {list(positions)} positions for {list(labels.shape)} labels, "
                "as it does under prompt tuning"
            )

    @torch.no_grad()
    def _verify(
        self, stock: torch.Tensor, logps: Any, logits: Any, auxiliary: Any, inputs: Any, items: Any
    ) -> None:
        """The model's own loss shows whether it pairs labels with positions as we do."""
        labels = inputs.get("shift_labels")
        if labels is None:  # with no regard to packing, of which the model's loss knows nothing
            labels = inputs["labels"]
            labels = losses.shift_labels(labels) if self._predicts_next_token() else labels
        is_autocast = self._trainer().accelerator.mixed_precision != "no"
        precision = torch.finfo(torch.bfloat16 if is_autocast else stock.dtype).eps
        if logps is None:
            logps = losses.token_logps(logits, labels)
        labels = labels[:, : logps.shape[1]]
        parts = stock.numel()  # nn.DataParallel returns a loss for each replica
        is_label = (labels != -100).to(logps.device).chunk(parts)[0]
        if not (count := int(is_label.sum())):
            return
        total, found = -logps.chunk(parts)[0][is_label].sum().item(), stock.flatten()[0].item()
        extras = [0.0]
        if isinstance(auxiliary, torch.Tensor):
            extras.append(self._auxiliary_coefficient() * auxiliary.flatten()[0].item())
        divisors = [count] if items is None else [count, torch.as_tensor(items).sum().item()]
        self._is_verified = math.isfinite(found)
        if self._is_verified and not any(
            math.isclose(found, total / divisor + extra, rel_tol=max(1e-4, 2 * precision))
            for divisor in divisors
            for extra in extras
        ):
            self._is_verified = False
            raise self._refuse(
                f"{type(self._model()).__name__} has another loss: on the first batch it gives "
                f"{found:.6g}, and the mean over the tokens is {total / count:.6g}. It may not "
                "shift its labels"
            )

    def _ask_for_logits(self, model: PreTrainedModel, patches: Patches) -> None:
        """The chunked head of TRL 1.12 returns only a sum, but without labels it gives logits."""

        def without_labels(module: object, args: Any, kwargs: Any) -> Any:
            return args, {name: value for name, value in kwargs.items() if "labels" not in name}

        def with_a_loss(module: object, args: Any, output: Any) -> None:
            output["loss"] = output.logits.new_zeros(())

        patches.set(self._trainer().args, "loss_type", "nll")
        patches.on_undo(model.register_forward_pre_hook(without_labels, with_kwargs=True).remove)
        patches.on_undo(model.register_forward_hook(with_a_loss).remove)

    def _auxiliary_coefficient(self) -> float:
        in_model = getattr(self._model().config.get_text_config(), "router_aux_loss_coef", 0.0)
        return float(getattr(self._trainer(), "router_aux_loss_coef", in_model))

    def _prevent_division_by_accumulation(self) -> None:
        """Every version of training_step leaves the loss of a compute_loss_func as it is."""
        assert self._unscaled is not None
        self._unscaled.set(self._trainer(), "compute_loss_func", "set by trainer-plugins")
        self._unscaled.set(self._trainer(), "loss_is_scaled_for_ga", True)


def _sample_bounds(positions: torch.Tensor) -> torch.Tensor:
    """cu_seq_lens of the flattened rows, padded with empty samples so that it needs no sync."""
    is_start = positions == 0
    is_start[:, 0] = True
    size = positions.numel()
    starts = torch.where(is_start.flatten(), torch.arange(size, device=positions.device), size)
    return torch.nn.functional.pad(starts.sort().values, (0, 1), value=size)
