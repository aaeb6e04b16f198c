"""Stores findings as they occur, so that a crash, a hang or a forked worker loses none."""

import contextlib
import itertools
import os
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from types import TracebackType
from typing import TYPE_CHECKING

from trainer_plugins._core.findings.finding import Finding, Kind
from trainer_plugins._core.findings.ledger import AS_CUDA, Explanation, finding_at, rename_devices
from trainer_plugins._core.findings.report import Report
from trainer_plugins._core.findings.site import Site
from trainer_plugins._core.frames import frames, package_of
from trainer_plugins._core.ranks import rank

from ...folder import RunFolder
from ..messages import Found, Waiting
from .faults import diagnose
from .faults.evidence import Evidence

if TYPE_CHECKING:
    from trainer_plugins.simulator._interface import Fault

_NOT_LIBRARIES = (None, "python", "trainer_plugins")


class FaultLog:
    """Listens to the simulator, and posts a finding for each refusal and each failed torch call.

    The script may catch such an error. At the end we take back the findings whose errors only a
    library has seen, since it falls back on a GPU too.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._faults, self._lock = folder, Report(), threading.RLock()
        self._numbers = itertools.count()
        self._posted: dict[int, Found] = {}  # by the finding's id
        self._errors: dict[int, list[BaseException]] = defaultdict(list)  # by the finding's id
        self._by_text: dict[str, Finding] = {}

    def store(self, finding: Finding) -> None:
        new = Found((rank(), os.getpid(), next(self._numbers)), finding)
        found = self._posted.setdefault(id(finding), new)
        self._folder.post(found, found.order)

    def refused(self, fault: "Fault") -> None:
        words = Explanation(str(fault.error), fault.operands, fault.fix)
        words = words.renaming_devices(AS_CUDA)
        site = Site.of_caller(fault.frame)
        self._add(finding_at(site, fault.kind, fault.operator, words, repaired=False), fault.error)

    def failed(self, error: Exception, arguments: tuple[object, ...]) -> None:
        from trainer_plugins._core.torch_compat import without_modes
        from trainer_plugins._placement.repair.call import Call

        if not any(error is known for errors in self._errors.values() for known in errors):
            with without_modes():
                tensors = list(Call(print, arguments, {}).tensors().values())
                callers = list(frames(sys._getframe(2)))
                self._diagnose(Evidence(error, _text(error), tensors, callers))

    @contextlib.contextmanager
    def waiting(self, operation: str) -> Iterator[None]:
        """Lets the command and the other ranks see where this rank waits."""
        import torch.distributed as dist

        from trainer_plugins._core import peers

        fix = "make the ranks send, receive and use their groups in one order"
        words = Explanation("", [], fix)
        finding = finding_at(Site.of_caller(), Kind.HANG, operation, words, repaired=False)
        finding.ranks, key = [dist.get_rank()], (os.getpid(), threading.get_ident())
        self._folder.post(Waiting(time.time(), dist.get_world_size(), finding), key)
        try:
            with peers.in_a_collective():
                yield
        finally:
            self._folder.withdraw(Waiting, key)

    def _diagnose(self, evidence: Evidence) -> Finding | None:
        if (diagnosis := diagnose(evidence)) is None:
            return None
        kind, words = diagnosis[0], diagnosis[1].renaming_devices(AS_CUDA)
        finding = finding_at(evidence.site(), kind, "unknown", words, repaired=False)
        return self._add(finding, evidence.error)

    def _add(self, finding: Finding, error: BaseException) -> Finding:
        with self._lock:
            held = self._by_text[_text(error)] = self._faults._add(finding)
            self._errors[id(held)][1:] = [error]  # the first and the last: each holds frames
            self.store(held)
        return held

    def explain_fatal(self, error: BaseException) -> Finding | None:
        """The finding behind the error that ends the script. It may quote another thread's."""
        text = _text(error)
        quoted = (f for words, f in reversed(self._by_text.items()) if words and words in text)
        # Lightning 2 rewords DDP's error on its way, so the same error may have another text.
        same = (f for f in self._by_text.values() if error in self._errors[id(f)])
        known = next(itertools.chain(same, quoted), None)
        if known is not None and "Traceback of TorchScript" in text:
            self.withdraw(known)  # the simulator saw only the Python line that called it
            words = Explanation(known.problem, known.operands, known.fix)
            site, kind = Evidence(error, text, None).site(), Kind(known.kind)
            known = self._add(finding_at(site, kind, known.operation, words, repaired=False), error)
        if known is not None:
            self._errors[id(known)].clear()  # whoever caught it on the way has not handled it
            return known
        others = (found.finding for found in self._folder.read(Found))
        of_a_child = (f for f in others if not f.repaired and f.problem in text)
        if found := next(of_a_child, None) or self._diagnose(Evidence(error, text, None)):
            self._errors[id(found)].clear()
        return found

    def withdraw(self, finding: Finding) -> None:
        self._folder.withdraw(Found, self._posted.pop(id(finding)).order)

    def finish(self) -> None:
        """Store the final counts, and take back what a library has dealt with."""
        for (_, process, _), finding in list(self._posted.values()):
            if process != os.getpid():  # a forked child has inherited it
                continue
            if self._was_handled_by_a_library(finding):
                self.withdraw(finding)
            else:
                self.store(finding)

    def _was_handled_by_a_library(self, finding: Finding) -> bool:
        """A library that tries an operation and falls back does the same on a GPU."""
        # The traceback of a caught error starts at the frame that caught it.
        catchers = [error.__traceback__ for error in self._errors[id(finding)]]
        return bool(catchers) and all(map(_stays_in_a_library, catchers))


def _text(error: BaseException) -> str:
    return rename_devices(str(error), AS_CUDA)


def _stays_in_a_library(catcher: TracebackType | None) -> bool:
    """Not so for a framework that catches whatever the user's main function raises."""
    packages = [package_of(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(catcher)]
    return bool(packages) and packages[0] not in _NOT_LIBRARIES and None not in packages
