"""Labels that teach nothing, the wrong token, or never the end."""

import collections
from typing import Any

import torch
from torch import Tensor

from .._base.frames import package_of
from .._findings.site import Site
from .._torch_compat import nodes_behind, saved_target_of
from .data import Reading, Tokens, tokens_of
from .subject import Run, Subject

IGNORED = -100  # the label of a position that is no target
_AHEAD = 4  # batches that a loader may have read beyond the one that runs
_SAMPLED_ROWS = 1024
LARGE_SHARE = 0.1  # of the rows
# Decoders that take their labels already shifted, as they do inside their encoder-decoder model.
_NOT_SHIFTING = "encoder_layers"


class Labels(Subject):
    """The batches of the first steps raise a suspicion, and all the rows have to bear it out."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._recent: collections.deque[Tokens | None] = collections.deque(maxlen=_AHEAD)
        self._loader: Any = None
        self._read_by: Any = None  # the loader of the batches that have been trained on
        self._site: Site | None = None
        self._passes = self._empty_passes = self._shifted_passes = 0
        self._has_an_empty_row = self._has_a_masked_end = self._is_judged = False

    def on_batch(self, batch: object, loader: object) -> None:
        if loader is not self._loader:
            self._recent.clear()
        self._loader = loader
        self._recent.append(tokens_of(batch))

    def before_backward(self, roots: list[Tensor]) -> None:
        recent = [tokens for tokens in self._recent if tokens is not None]
        if not recent or self._is_judged:
            return
        self._read_by, self._passes = self._loader, self._passes + 1
        self._site = self._site or Site.of_caller()
        targets = [tokens.labels != IGNORED for tokens in recent]
        self._has_an_empty_row |= not targets[-1].any(1).all()
        self._has_a_masked_end |= self._masks_the_end(recent[-1])
        if not any(map(torch.any, targets)):
            is_dead = all(not (root != 0).any() or root.isnan().any() for root in roots)
            self._empty_passes += is_dead or any((t == IGNORED).all() for t in _targets(roots))
        elif all(map(_is_shifted, recent)):
            self._shifted_passes += self._is_shifted_again(roots, recent)

    def _is_shifted_again(self, roots: list[Tensor], recent: list[Tokens]) -> bool:
        """By the targets that the loss has saved, or else by the kind of a stock model."""
        used = [target.cpu().flatten() for target in _targets(roots)]
        if not used:
            return self._is_a_stock_causal_model()

        def is_used(labels: Tensor) -> bool:
            return any(target.equal(labels.flatten()) for target in used)

        later = [tokens.labels[:, 1:] for tokens in recent]
        padded = [torch.nn.functional.pad(labels, (0, 1), value=IGNORED) for labels in later]
        as_given = [part for t in recent for part in (t.labels, t.labels[:, :-1])]
        return any(map(is_used, later + padded)) and not any(map(is_used, as_given))

    def _is_a_stock_causal_model(self) -> bool:
        trainer = self.run.trainer
        if trainer is None or getattr(trainer, "compute_loss_func", None):
            return False
        model = getattr(trainer.model, "get_base_model", lambda: trainer.model)()
        codes = (type(trainer).compute_loss.__code__, type(model).__init__.__code__)
        is_stock = all(package_of(code.co_filename) in ("transformers", "trl") for code in codes)
        is_causal = type(model).__name__.endswith(("ForCausalLM", "LMHeadModel"))
        return is_stock and is_causal and not hasattr(model.config, _NOT_SHIFTING)

    def _holders(self) -> list[Any]:
        """What may know the tokenizer and its settings."""
        collator, trainer = getattr(self._loader, "collate_fn", None), self.run.trainer
        collator = getattr(collator, "data_collator", collator)
        tokenizers = (
            getattr(collator, "tokenizer", None),
            vars(trainer or self).get("processing_class"),
        )
        configs = (vars(model).get("config") for model in self.run.models)
        return [collator, *tokenizers, getattr(trainer, "args", None), *configs]

    def _setting(self, name: str) -> Any:
        values = (getattr(holder, name, None) for holder in self._holders())
        return next((value for value in values if value is not None), None)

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
        if self._is_judged or not self._passes:
            return
        self._is_judged, self._loader = True, self._read_by
        if self._empty_passes == self._passes:
            self._judge_targets()
        elif self._has_an_empty_row:
            self._note_empty_rows()
        if self._shifted_passes and self._shifted_passes + self._empty_passes == self._passes:
            self._find(
                "shifted labels",
                "the labels are shifted twice: they are the input_ids one place on, and the loss "
                "shifts them again, so the model learns the token after the next",
                "pass the input_ids themselves as labels, and leave the shift to the model",
            )
        if self._has_a_masked_end:
            self._judge_ends()

    def _read(self) -> Reading:
        return Reading(self._loader, may_restart_a_stream=self.run.setting.sees_the_whole_job)

    def _find(self, test: str, problem: str, fix: str) -> None:
        assert self._site is not None
        self.run.find(self._site, test, problem, fix)

    def _judge_targets(self) -> None:
        reading, lengths = self._read(), set[int]()
        for tokens in reading:
            if tokens is None or (tokens.labels != IGNORED).any():
                return self._note_empty_rows()
            real = torch.ones_like(tokens.labels) if tokens.mask is None else tokens.mask
            lengths.update(real.sum(1).tolist())
        if not reading.is_whole:
            read = f", nor any of {reading.rows:,} rows that were read" * bool(reading.rows)
            return self.run.setting.note(f"no row of the first steps has a target{read}")
        rows = f"all {reading.rows:,} rows"
        options = ((name, self._setting(name)) for name in ("max_length", "max_seq_length"))
        limit = next((f"{name}={size}" for name, size in options if {size} == lengths), None)
        if limit:
            problem, fix = f"{limit} cuts the answer off {rows}", "raise it, or shorten the prompts"
        elif template := self._setting("response_template"):
            problem = f"the response_template {template!r} is found in none of the rows"
            fix = "pass the template's token ids as they appear inside a formatted row"
        else:
            same = f", and each is {min(lengths):,} tokens long" * (len(lengths) == 1)
            problem = f"{self._maker()} masks every token of {rows}{same}"
            fix = (
                "see that the answer's marker is found in a tokenised row as it is written, and "
                "that truncation leaves some of the answer"
            )
        return self._find("no target", f"{problem}, so their labels are all {IGNORED}", fix)

    def _maker(self) -> str:
        collator = self._holders()[0]
        row = next(iter(self._loader.dataset))
        labels = row.get("labels") if hasattr(row, "get") else None
        if labels is not None and all(label == IGNORED for label in labels):
            return "the data set"
        return f"the collator {getattr(collator, '__name__', type(collator).__name__)}"

    def _note_empty_rows(self) -> None:
        rows = empty = 0
        for tokens in self._read():
            if tokens is None or rows >= _SAMPLED_ROWS:
                break
            rows += len(tokens.labels)
            empty += int((tokens.labels == IGNORED).all(1).sum())
        if rows and empty >= LARGE_SHARE * rows:
            self.run.setting.note(
                f"{empty:,} of the first {rows:,} rows have no target, as when truncation cuts "
                "off the answer"
            )

    def _judge_ends(self) -> None:
        reading, end = self._read(), self._setting("eos_token_id")
        if any(tokens is None or (tokens.labels == end).any() for tokens in reading):
            return
        if not reading.is_whole:
            return self.run.setting.note(
                f"the end token {end} was a target in no row that was read"
            )
        self._find(
            "end token",
            f"the end token {end} is a target in none of the {reading.rows:,} rows, because it is "
            "also the pad token and is masked with the padding. The model will not learn to stop",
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
    """Those of each cross entropy behind the loss."""
    nodes = (node for node in nodes_behind(roots) if node.name().startswith("NllLoss"))
    return [target for node in nodes if (target := saved_target_of(node)) is not None]
