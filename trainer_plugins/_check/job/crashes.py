"""Makes a finding of an error that ends the job, unless the error is about this machine."""

import json
import re
import traceback
from collections.abc import Iterator

from ..._base.frames import locals_of, package_of
from ..._findings.finding import Finding, Kind
from ..._findings.ledger import Explanation, finding_at
from .faults.evidence import Evidence

_NETWORK = (
    *("requests", "urllib3", "httpx", "httpcore", "aiohttp", "huggingface_hub", "botocore"),
    *("openai", "wandb", "mlflow"),
)
_ANYWHERE = "the job meets this error on any machine: correct it at this line"
_CAUSES = (
    (
        "metric_for_best_model",
        "set metric_for_best_model to one of the metrics that evaluation returns",
    ),
    (
        "No such file or directory|does not exist",
        "make the folder before writing into it, or correct the path",
    ),
    ("No module named", "install that package, here and on the GPU's machine"),
)


def is_about_this_machine(error: BaseException, *, has_learnt: bool) -> bool:
    """As with the network, or with data or a package that a laptop may lack from the start."""
    for part in _chain(error):
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(part.__traceback__)]
        is_remote = any(package_of(f) in _NETWORK or re.search("urllib|socket", f) for f in files)
        if is_remote or isinstance(part, ConnectionError | PermissionError | MemoryError):
            return True
    is_lacking = isinstance(error, OSError | ImportError) and not has_learnt
    return is_lacking or bool(
        re.search("can't allocate memory|No space left|Read-only", str(error))
    )


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def as_finding(evidence: Evidence) -> Finding:
    name = type(evidence.error).__name__
    problem = f"{name}: {evidence.summary}" if evidence.summary else name
    words = evidence.first_match(_CAUSES) or evidence.explained(_ANYWHERE)
    words = _unwritable_metric(evidence, problem) or words._replace(problem=problem)
    return finding_at(evidence.site(), Kind.CRASH, "unknown", words, repaired=False)


def _unwritable_metric(evidence: Evidence, problem: str) -> Explanation | None:
    """A trainer writes every metric that it has logged into each checkpoint."""
    if "JSON serializable" not in evidence.text:
        return None
    for frame, _ in reversed(evidence.frames()):
        scope = locals_of(frame)
        logs = getattr(scope.get("self"), "log_history", None) or [scope.get("metrics")]
        entries = (item for log in logs if isinstance(log, dict) for item in log.items())
        if name := next((name for name, value in entries if not _fits_json(value)), None):
            fix = f"return {name} as a number or a list, with .item() or .tolist()"
            return Explanation(f"the metric {name} cannot be saved: {problem}", [], fix)
    return None


def _fits_json(value: object) -> bool:
    try:
        json.dumps(value)
    except TypeError:
        return False
    return True
