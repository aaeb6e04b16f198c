"""Makes findings of the errors that a GPU would raise too.

A kind's module is named as the kind is, and has `explain(evidence) -> Explanation | None`.
"""

import importlib
import importlib.util

from trainer_plugins._core.findings.finding import Kind
from trainer_plugins._core.findings.ledger import Explanation

from .evidence import Evidence


def diagnose(evidence: Evidence) -> tuple[Kind, Explanation] | None:
    """The later kinds are the more particular, so the last that explains an error names it."""
    if not evidence.is_raised_by_user():
        for kind in reversed(Kind):
            has_a_module = importlib.util.find_spec(name := f"{__name__}.{kind.value}")
            if has_a_module and (explanation := importlib.import_module(name).explain(evidence)):
                return kind, explanation
    return None
