"""Describes why a job did not finish."""

import dataclasses
import enum
import re
import signal
import textwrap
import time
import traceback

from trainer_plugins._core.findings.finding import short_path
from trainer_plugins._core.frames import package_of
from trainer_plugins._core.ranks import has_lost_a_peer

_LONGEST_QUOTE = 200  # letters of an error's message. Its traceback has all of it.


class Cause(enum.Enum):
    """The exit status and the advice follow from this, and never from a message's words."""

    FAULT = "a fault that a finding describes"
    ERROR = "an error that the job raised"
    EXIT = "an exit status other than 0"
    ENVIRONMENT = "a missing file, package or setting, or a signal from outside"
    DEPARTURE = "something that we did differently from the real run"
    SIMULATOR = "a gap in the simulator"
    MEMORY = "the allowance of the host's memory"
    TIMEOUT = "the time limit"
    INTERRUPT = "the user"


@dataclasses.dataclass(frozen=True)
class Failure:
    """`details` is the process's traceback or stack, if that helps."""

    cause: Cause
    message: str
    details: str = ""
    is_consequence: bool = False  # of another process's end, as a launcher's failure is
    lines: tuple[tuple[str, int], ...] = ()  # the user's files and lines in the traceback
    status: int = 0  # for an EXIT
    time: float = dataclasses.field(default_factory=time.time, compare=False)

    def reworded(self, template: str) -> "Failure":
        """`template` has "{}" where the old message goes."""
        return dataclasses.replace(self, message=template.replace("{}", self.message, 1))


class JobError(Exception):
    """Ends a job with a failure that is already put into words."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def failure_of(error: BaseException) -> Failure:
    cause = Cause.ENVIRONMENT if isinstance(error, OSError | ImportError) else Cause.ERROR
    stack = ((f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__))
    lines = tuple((file, line) for file, line in stack if package_of(file) is None)
    text = re.sub(r"\x1b\[\d*m", "", str(error)[: _LONGEST_QUOTE * 10])  # torch sets words in bold.
    words = textwrap.shorten(text, _LONGEST_QUOTE, placeholder="...")
    message = f"the script raised {type(error).__name__}"
    if lines:
        message += f" at {short_path(lines[-1][0])}:{lines[-1][1]}"
    if words:
        message += f": {words.rstrip('.')}"
    return Failure(cause, message, _script_traceback(error), has_lost_a_peer(error), lines)


def death(who: str, status: int, stack: str) -> Failure:
    if status > 0:
        return Failure(Cause.EXIT, f"{who} exited with status {status}", stack, status=status)
    return Failure(Cause.ENVIRONMENT, f"{who} died of signal {signal.Signals(-status).name}", stack)


def _without_our_frames(stack: traceback.StackSummary) -> list[traceback.FrameSummary]:
    """Our modes call a torch function again, so its first frame goes with theirs."""
    theirs: list[traceback.FrameSummary] = []
    for frame in stack:
        if package_of(frame.filename) != "trainer_plugins":
            theirs.append(frame)
        elif theirs and theirs[-1].name == "handle_torch_function":
            del theirs[-2:]
    return theirs


def _script_traceback(error: BaseException) -> str:
    """The traceback as Python would have printed it without us."""
    summary = traceback.TracebackException.from_exception(error)
    part: traceback.TracebackException | None = summary
    while part is not None:
        theirs = _without_our_frames(part.stack)
        start = next((i for i, f in enumerate(theirs) if package_of(f.filename) != "python"), None)
        # A syntax error has no frame in the script. Any other such error is ours, so show it all.
        if start is not None or isinstance(error, SyntaxError):
            part.stack[:] = theirs[start:] if start is not None else []
        part = part.__cause__ or part.__context__
    return "".join(summary.format())
