"""Makes findings of the errors that a GPU would raise too. There is a module for each kind."""

from typing import Any

from ..._findings.finding import Kind
from ..._findings.ledger import Explanation
from . import ddp, device, dtype, index, setup
from .evidence import Evidence

# The first that explains an error decides its kind.
_KINDS = (
    (Kind.SETUP, setup),
    (Kind.DDP, ddp),
    (Kind.INDEX, index),
    (Kind.DTYPE, dtype),
    (Kind.OPERATION, device),
)


def diagnose(evidence: Evidence) -> tuple[Kind, Explanation] | None:
    module: Any
    for kind, module in () if evidence.is_raised_by_user() else _KINDS:
        if explanation := module.explain(evidence):
            return kind, explanation
    return None
