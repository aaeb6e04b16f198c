"""Turns each occurrence of a fault into a finding, or into a count on its finding."""

import dataclasses
import re
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from ..ranks import own_ranks
from .edit import Edit
from .finding import Finding, Kind, Operand
from .report import Report
from .site import Site, library_of, source_line

AS_CUDA = {"sim": "cuda"}  # how findings name the simulated devices under their disguise
_lock = threading.RLock()  # not a ledger's own, since ledgers are copied with their trainers


class Explanation(NamedTuple):
    """A fault in words: what went wrong, with which tensors, and how to end it."""

    problem: str
    operands: list[Operand]
    fix: str
    edits: Sequence[Edit] = ()
    subject: str | None = None

    def renaming_devices(self, names: Mapping[str, str]) -> "Explanation":
        operands = [
            dataclasses.replace(
                operand,
                device=rename_devices(operand.device, names),
                moved_to=operand.moved_to and rename_devices(operand.moved_to, names),
            )
            for operand in self.operands
        ]
        return self._replace(problem=rename_devices(self.problem, names), operands=operands)


def rename_devices(text: str, names: Mapping[str, str]) -> str:
    """Show devices under another type: "sim:0" as "cuda:0" for `{"sim": "cuda"}`."""
    for real, shown in names.items():  # torch names the tensor types of other backends otherwise.
        text = re.sub(rf"\b{real}([A-Z]\w+)Type\b", rf"torch.{shown}.\1Tensor", text)
    return re.sub(r"\b\w+(?=:\d)", lambda word: names.get(word[0], word[0]), text)


def finding_at(
    site: Site, kind: Kind, operation: str, explanation: Explanation, *, repaired: bool
) -> Finding:
    user_file, user_line = site.user or (None, None)
    return Finding(
        kind=kind.value,
        file=site.file,
        line=site.line,
        operation=operation,
        count=1,
        fix=explanation.fix,
        problem=explanation.problem,
        function=site.code.co_name,
        source=source_line(site.file, site.line),
        operands=explanation.operands,
        repaired=repaired,
        library=library_of(site.file),
        user_file=user_file,
        user_line=user_line,
        ranks=own_ranks(),
        edits=list(explanation.edits),
        subject=explanation.subject,
    )


class Ledger:
    """Fills a report from any thread, and calls `announce` for each new finding."""

    def __init__(self, report: Report, announce: Callable[[Finding], None]) -> None:
        self.report, self._announce = report, announce
        self._known: dict[Hashable, Finding] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_known": {}}  # its keys hold code objects

    def enter(self, key: Hashable, make_finding: Callable[[], Finding]) -> None:
        """Count an occurrence. Wording one is slow, so that is done once for each `key`."""
        with _lock:
            if key in self._known:
                self._known[key].count += 1
                return
            finding = make_finding()
            self._known[key] = self.report._add(finding)
            if self._known[key] is finding:
                self._announce(finding)
