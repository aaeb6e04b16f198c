"""Finds rows with two start tokens, and a target token that the model can never single out."""

import collections
from typing import Any

import torch
from torch import Tensor, nn

from trainer_plugins._core.findings.finding import counted
from trainer_plugins._core.findings.site import Site

from .rule import Rule, Run, is_a_causal_lm
from .tokens import IGNORED, Tokens, tokens_of
from .values import is_readable

_FEWEST_ROWS = 2  # from which "every row" is said
_MAX_TARGETS, _FIRST_COLUMNS, _MAX_COMPARED = 32, 16, 64
_EQUAL = 1e-3  # of a usual weight's size. Reserved rows are often equal only up to rounding.


class SpecialTokens(Rule):
    """Counts in how many of the trained rows each token is a target, and how the rows start."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._batch: Tokens | None = None
        self._loader: object = None
        self._site: Site | None = None
        self._rows = self._double_starts = 0
        self._targets = collections.Counter[int]()

    def on_batch(self, batch: object, loader: object) -> None:
        self._batch, self._loader = tokens_of(batch), loader

    def before_backward(self, roots: list[Tensor]) -> None:
        tokens, self._batch = self._batch, None
        if tokens is None:
            return
        self._site, self._rows = self._site or Site.of_caller(), self._rows + len(tokens.labels)
        for row in tokens.labels:
            self._targets.update(row[row != IGNORED].unique().tolist())
        start = self.run.option("bos_token_id", self._loader)
        # With no mask, padding on the left would pass for start tokens.
        is_known = tokens.mask is not None or start != self.run.option("pad_token_id", self._loader)
        if tokens.ids is not None and is_known:
            for number, ids in enumerate(tokens.ids):
                first = (ids if tokens.mask is None else ids[tokens.mask[number] != 0])[:3].tolist()
                self._double_starts += first[:2] == [start, start] and first[2:] != [start]

    def judge(self) -> None:
        if self._site is None or self._rows < _FEWEST_ROWS:
            return
        if self._double_starts == self._rows:
            self.run.find(
                self._site,
                "two start tokens",
                f"all {self._rows:,} rows that ran begin with two start tokens, as when a chat "
                "template writes one and the tokenizer adds another. Inference will see only one",
                "tokenise the template's text with add_special_tokens=False",
            )
        if self.run.context.has_real_values() and (head := self._frozen_head()) is not None:
            self._judge_the_targets(self._site, head)

    def _frozen_head(self) -> Tensor | None:
        """A whole matrix that alone gives the logits: no adapter, shard or bias takes part."""
        models = self.run.modules()
        for model in filter(is_a_causal_lm, models):
            head: Any = getattr(model, "get_output_embeddings", lambda: None)()
            if type(head) is nn.Linear and head.bias is None and head in models:
                weight = head.weight
                is_whole = type(weight) is nn.Parameter and weight.dim() == 2
                if is_whole and is_readable(weight) and not weight.requires_grad:
                    return weight
        return None

    def _judge_the_targets(self, site: Site, head: Tensor) -> None:
        """Only a token that most rows have, as the end of a turn, is worth a finding."""
        usual = [t for t, rows in self._targets.most_common(_MAX_TARGETS) if rows > self._rows / 2]
        usual = [token for token in usual if 0 <= token < len(head)]
        for token in usual:
            if twins := _rows_equal_to(head, token, _EQUAL * float(head[:256].float().std())):
                self.run.find(
                    site,
                    "frozen token",
                    f"the model can never single out the target token {self._name(token)}: its "
                    f"row of the output layer is frozen, and equal to that of at least "
                    f"{counted(twins, 'other token')}. If it ends a turn, the model will not "
                    "learn to stop",
                    'train the output layer too, as with modules_to_save=["lm_head"], or end each '
                    "turn with a token that the base model knows",
                )

    def _name(self, token: int) -> str:
        convert = self.run.option("convert_ids_to_tokens", self._loader)
        is_allowed = convert is not None and self.run.context.may_call_the_job
        return f"{token} ({convert(token)})" if is_allowed else str(token)


def _rows_equal_to(head: Tensor, token: int, tolerance: float) -> int:
    """The first columns rule most rows out, which spares a copy of the matrix."""
    starts = head[:, :_FIRST_COLUMNS].float()
    near = ((starts - starts[token]).abs().amax(1) <= tolerance).nonzero().flatten()
    others = head[near[near != token][:_MAX_COMPARED]].float()
    return int(torch.count_nonzero((others - head[token]).abs().amax(1) <= tolerance))
