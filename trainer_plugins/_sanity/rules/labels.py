"""Finds labels that teach nothing, the wrong token, or never the end of a text."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainer_plugins._core.findings.site import Site
from trainer_plugins._core.frames import is_stock
from trainer_plugins._core.torch_compat import nodes_behind, saved_target_of

from .rule import Rule, Run, base_model_of, is_a_causal_lm
from .tokens import IGNORED, RowCount, Tokens, tokens_of
from .values import has_no_loss

_AHEAD = 4  # batches that a loader may have read beyond the one that runs
_SAMPLED_ROWS = 1024
LARGE_SHARE = 0.1  # of the rows
# Decoders that take their labels already shifted, as they do inside their encoder-decoder model.
_NOT_SHIFTING = "encoder_layers"


class Labels(Rule):
    """Compares each batch's labels with its inputs, and with the targets that the loss has used.

    A real run judges the batches of its first steps. Under `check`, a finding needs all rows to
    agree.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._recent = collections.deque[Tokens | None](maxlen=1 if run.trainer else _AHEAD)
        self._loader: Any = None
        self._trained_on: Any = None  # the loader of the batches that had a backward pass
        self._site: Site | None = None
        self._seen = RowCount()
        self._passes = self._empty_passes = self._shifted_passes = 0
        self._has_another_loss = self._has_a_masked_end = False

    def on_batch(self, batch: object, loader: object) -> None:
        if loader is not self._loader:
            self._recent.clear()
        self._loader = loader
        self._recent.append(tokens_of(batch))

    def before_backward(self, roots: list[Tensor]) -> None:
        recent = [tokens for tokens in self._recent if tokens is not None]
        self._seen.add(recent[-1] if recent else None, self._setting("eos_token_id"))
        if not recent:
            return
        self._trained_on, self._passes = self._loader, self._passes + 1
        self._site = self._site or Site.of_caller()
        if all((tokens.labels == IGNORED).all() for tokens in recent):
            is_dead = has_no_loss(roots)
            self._empty_passes += is_dead or any((t == IGNORED).all() for t in _targets(roots))
            self._has_another_loss |= not (is_dead or self._has_a_stock_causal_loss())
        elif all(map(_is_shifted, recent)):
            self._shifted_passes += self._loss_shifts(roots, recent)
        elif not self._has_a_masked_end and self._masks_the_end(recent[-1]):
            # Only a model that predicts the next token has to learn where to stop.
            self._has_a_masked_end = self._loss_shifts(roots, recent)

    def _loss_shifts(self, roots: list[Tensor], recent: list[Tokens]) -> bool:
        """Goes by the targets that the loss has saved. Without them, only a stock loss is known."""
        used = [target.cpu().flatten() for target in _targets(roots)]
        if not used:
            return self._has_a_stock_causal_loss()

        def is_used(labels: Tensor) -> bool:
            return any(target.equal(labels.flatten()) for target in used)

        later = [tokens.labels[:, 1:] for tokens in recent]
        padded = [torch.nn.functional.pad(labels, (0, 1), value=IGNORED) for labels in later]
        as_given = [part for t in recent for part in (t.labels, t.labels[:, :-1])]
        return any(map(is_used, later + padded)) and not any(map(is_used, as_given))

    def _has_a_stock_causal_loss(self) -> bool:
        trainer = self.run.trainer
        if trainer is None or getattr(trainer, "compute_loss_func", None):
            return False
        model = base_model_of(trainer)
        if not is_a_causal_lm(model):
            return False
        code = trainer.compute_loss, model.forward, getattr(model, "loss_function", None)
        return all(map(is_stock, code)) and not hasattr(model.config, _NOT_SHIFTING)

    def _setting(self, name: str) -> Any:
        return self.run.option(name, self._loader)

    def _masks_the_end(self, tokens: Tokens) -> bool:
        """Whether a real end token follows a target and is none, where it is also the padding."""
        ids, labels, mask = tokens
        end = self._setting("eos_token_id")
        if ids is None or mask is None or not isinstance(end, int):
            return False
        is_padding = end == self._setting("pad_token_id") or bool((ids[mask == 0] == end).any())
        is_masked_end = (ids == end) & (mask == 1) & (labels == IGNORED)
        return is_padding and bool((is_masked_end[:, 1:] & (labels == ids)[:, :-1]).any())

    def judge(self) -> None:
        self._loader = self._trained_on
        is_empty = 0 < self._passes == self._empty_passes
        if is_empty:
            self._judge_targets()
        elif self._seen.empty_rows:
            self._note_empty_rows()
        # One rank's share of the rows may have no target, while the others learn.
        is_idle = self.run.has_found("no target") and not self._has_another_loss
        ranks = self.run.post("labels", is_idle)
        if ranks and all(ranks):
            self.run.confirm("no target", f"no row in {self.run.steps} steps had a target")
        if self._shifted_passes and self._shifted_passes + self._empty_passes == self._passes:
            self._find(
                "shifted labels",
                "the labels are shifted twice: they are the input_ids one place on, and the loss "
                "shifts them again, so the model learns the token after the next",
                "pass the input_ids themselves as labels, and leave the shift to the model",
            )
        if self._has_a_masked_end and not self._seen.has_an_end:
            self._judge_ends()

    def _count(self, is_enough: Callable[[RowCount], bool]) -> tuple[RowCount, str]:
        """Returns the count of the rows that decide, and words for those rows."""
        if (reading := self.run.context.read_again(self._loader)) is None:
            return self._seen, f"{self._seen.rows:,} rows of the first steps"
        count, end = RowCount(), self._setting("eos_token_id")
        for tokens in reading:
            count.add(tokens, end)
            if not count.is_whole or is_enough(count):
                break
        count.is_whole = reading.is_whole
        return count, f"{count.rows:,} rows"

    def _find(self, test: str, problem: str, fix: str) -> None:
        assert self._site is not None
        self.run.find(self._site, test, problem, fix)

    def _judge_targets(self) -> None:
        count, rows = self._count(lambda count: count.empty_rows < count.rows)
        if count.empty_rows < count.rows:
            return self._note_empty_rows()
        if not count.is_whole:
            return self.run.context.note(f"none of the {rows} that were read has a target")
        options = ((name, self._setting(name)) for name in ("max_length", "max_seq_length"))
        limit = next((f"{name}={size}" for name, size in options if {size} == count.lengths), None)
        if limit:
            problem = f"{limit} cuts the answer off all {rows}"
            fix = "raise it, or shorten the prompts"
        elif template := self._setting("response_template"):
            problem = f"the response_template {template!r} is found in none of the {rows}"
            fix = "pass the template's token ids as they appear inside a formatted row"
        else:
            reading = self.run.context.read_again(self._loader)
            masker = reading.masker() if reading else "the data set or the collator"
            problem = f"{masker} masks every token of all {rows}"
            if len(count.lengths) == 1:
                problem += f", and each is {min(count.lengths):,} tokens long"
            fix = (
                "see that the answer's marker is found in a tokenised row as it is written, and "
                "that truncation leaves some of the answer"
            )
        return self._find("no target", f"{problem}, so their labels are all {IGNORED}", fix)

    def _note_empty_rows(self) -> None:
        count, _ = self._count(lambda count: count.rows >= _SAMPLED_ROWS)
        if count.rows and count.empty_rows >= LARGE_SHARE * count.rows:
            self.run.context.note(
                f"{count.empty_rows:,} of the first {count.rows:,} rows have no target, as when "
                "truncation cuts off the answer"
            )

    def _judge_ends(self) -> None:
        count, rows = self._count(lambda count: count.has_an_end)
        problem = f"the end token {self._setting('eos_token_id')} is a target in none of the {rows}"
        if count.has_an_end:
            return
        if not count.is_whole:
            return self.run.context.note(f"{problem} that were read")
        self._find(
            "end token",
            f"{problem}, because it is also the pad token and is masked with the padding. The "
            "model will not learn to stop",
            "give the tokenizer a pad token of its own, or mask the labels by attention_mask",
        )


def _is_shifted(tokens: Tokens) -> bool:
    ids, labels, _ = tokens
    if ids is None:
        return False
    is_target = labels != IGNORED
    is_the_next = (labels[:, :-1] == ids[:, 1:]) | ~is_target[:, :-1]
    if tokens.mask is not None:  # the last target of a padded row is not among its inputs
        is_the_next |= tokens.mask[:, 1:] == 0
    return bool(is_the_next.all()) and bool(((labels != ids) & is_target)[:, :-1].any())


def _targets(roots: list[Tensor]) -> list[Tensor]:
    """Returns the targets of each cross entropy behind the loss."""
    nodes = (node for node in nodes_behind(roots) if node.name().startswith("NllLoss"))
    return [target for node in nodes if (target := saved_target_of(node)) is not None]
