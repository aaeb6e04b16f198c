"""Makes a finding of an error that ends the job, unless the error is this machine's or our own."""

import errno
import json
import os
import traceback
from collections.abc import Iterator

from trainer_plugins._core.findings.finding import Finding, Kind
from trainer_plugins._core.findings.ledger import Explanation, finding_at
from trainer_plugins._core.frames import locals_of

from .faults.evidence import Evidence

_NETWORK = (
    *("requests", "urllib3", "httpx", "httpcore", "aiohttp", "huggingface_hub", "botocore"),
    *("openai", "wandb", "mlflow", "urllib", "socket"),
)
# torch and the libraries in Rust pass these on in the system's words, and with no number.
_OUT_OF_ROOM = [os.strerror(getattr(errno, name)) for name in ("ENOMEM", "ENOSPC", "EROFS")]
# A checked job has no terminal and no keyboard, though the real one may.
_NO_TERMINAL = [*map(os.strerror, (errno.ENOTTY, errno.ENXIO)), "EOF when reading a line"]
_ADVICE = {
    "metric_for_best_model": "set metric_for_best_model to a metric that evaluation returns",
    "No such file or directory|does not exist": (
        "make the folder before writing into it, or correct the path"
    ),
    "No module named": "install that package, here and on the GPU's machine",
}


def is_about_this_machine(error: BaseException, *, has_learnt: bool) -> bool:
    """Whether it is about the network, memory, disk or terminal, or a file missing early on."""
    is_lacking = isinstance(error, OSError | ImportError) and not has_learnt
    local = ConnectionError | PermissionError | MemoryError
    is_local = any(isinstance(part, local) for part in _chain(error))
    is_local |= any(words in str(error) for words in (*_OUT_OF_ROOM, *_NO_TERMINAL))
    return is_lacking or is_local


def came_from_a_client(error: BaseException) -> bool:
    """Whether a network client has raised it. The GPU's machine may get another answer."""
    stack = (frame for part in _chain(error) for frame, _ in traceback.walk_tb(part.__traceback__))
    return any(f.f_globals.get("__name__", "").partition(".")[0] in _NETWORK for f in stack)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def as_finding(evidence: Evidence) -> Finding:
    problem = ": ".join(filter(None, [type(evidence.error).__name__, evidence.message]))
    words = evidence.first_match(_ADVICE) or evidence.explained("")
    words = _unwritable_metric(evidence, problem) or words._replace(problem=problem)
    site = evidence.users_site() or evidence.site()
    return finding_at(site, Kind.CRASH, "unknown", words, repaired=False)


def _unwritable_metric(evidence: Evidence, problem: str) -> Explanation | None:
    """A trainer writes every metric that it has logged into each checkpoint."""
    if "JSON serializable" in evidence.text:
        for frame, _ in reversed(evidence.frames()):
            scope = locals_of(frame)
            logs = getattr(scope.get("self"), "log_history", None) or [scope.get("metrics")]
            for name, value in (
                item for log in logs if isinstance(log, dict) for item in log.items()
            ):
                try:
                    json.dumps(value)
                except TypeError:
                    fix = f"return {name} as a number or a list, with .item() or .tolist()"
                    return Explanation(f"the metric {name} cannot be saved: {problem}", [], fix)
    return None
