"""Gathers what is known of an error: its text, its frames, and the tensors of its call."""

import dataclasses
import re
import traceback
from collections.abc import Mapping
from types import FrameType
from typing import Any

from trainer_plugins._core.findings.finding import MAX_OPERANDS, describe
from trainer_plugins._core.findings.ledger import Explanation
from trainer_plugins._core.findings.site import Site
from trainer_plugins._core.frames import is_raised_by_user, package_of

_QUOTED_FRAME = re.compile(r'^  File "(.+)", line (\d+), in (.+)', re.MULTILINE)


@dataclasses.dataclass
class Evidence:
    """An error to explain. `tensors` is None if we saw it only when it ended the script."""

    error: BaseException
    text: str  # with the devices named as the user knows them
    tensors: list[Any] | None
    callers: list[FrameType] = dataclasses.field(default_factory=list)  # above the traceback

    @property
    def summary(self) -> str:
        """The error in one line. That of a worker or replica follows a quoted traceback."""
        lines = self.text.strip().splitlines() or [""]
        line = lines[-1] if "Traceback" in self.text else lines[0]
        return re.sub(r"^([\w.]+(Error|Exception): )+|\x1b\[\d*m", "", line)[:300].strip()

    @property
    def message(self) -> str:
        """The whole message, without any traceback that it quotes."""
        text = re.sub(r"(?s).*Traceback.*?\n[\w.]+(Error|Exception): |\x1b\[\d*m", "", self.text)
        return text.strip()

    def frames(self) -> list[tuple[FrameType, int]]:
        """Outermost first."""
        above = [(frame, frame.f_lineno) for frame in reversed(self.callers)]
        return [*above, *traceback.walk_tb(self.error.__traceback__)]

    def is_on_the_device(self) -> bool:
        return any(not tensor.is_cpu for tensor in self.tensors or ())

    def is_raised_by_user(self) -> bool:
        return is_raised_by_user(self.error)

    def explained(self, fix: str, problem: str | None = None) -> Explanation:
        tensors = enumerate((self.tensors or [])[:MAX_OPERANDS])
        operands = [describe(f"args[{number}]", tensor) for number, tensor in tensors]
        return Explanation(problem or self.summary, operands, fix)

    def first_match(self, causes: Mapping[str, str]) -> Explanation | None:
        """`causes` has the fix for each pattern of the error's text."""
        fix = next((fix for pattern, fix in causes.items() if re.search(pattern, self.text)), None)
        return self.explained(fix) if fix else None

    def site(self) -> Site:
        """The line where the error arose."""
        return Site.to_blame(self._sites())

    def users_site(self) -> Site | None:
        """The last line of the user's on the way to the error."""
        return next((site for site in self._sites() if package_of(site.file) is None), None)

    def _sites(self) -> list[Site]:
        stack = [Site(frame.f_code, line) for frame, line in self.frames()]
        # TorchScript's frames and a worker's are only text.
        quoted = _QUOTED_FRAME.findall(str(self.error))
        stack += [Site.of_text(file, int(line), function) for file, line, function in quoted]
        return stack[::-1]
