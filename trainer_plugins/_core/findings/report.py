"""Collects the findings of a run, and stores them as JSON."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from ..files import replacing
from ..pickles import pickled_by_public_name
from .edit import Edit
from .finding import Finding, Operand

FORMAT_VERSION = 1


@pickled_by_public_name
class Report:
    """The findings of one run, in the order in which they first occurred."""

    def __init__(self) -> None:
        self._findings: dict[tuple[object, ...], Finding] = {}

    @property
    def findings(self) -> list[Finding]:
        return list(self._findings.values())

    @property
    def repairs(self) -> int:
        """How many times anything was repaired."""
        return sum(finding.count for finding in self._findings.values() if finding.repaired)

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.findings)) or "No device mismatches."

    def _add(self, finding: Finding) -> Finding:
        """Add a finding, or merge it into its line's. Returns the one that the report holds."""
        held = self._findings.setdefault(finding._key, finding)
        if held is not finding:
            held.count += finding.count
            held.repaired &= finding.repaired
            held.ranks = sorted({*held.ranks, *finding.ranks})
            if finding.fix not in held.fix:
                held.fix += f"; and {finding.fix}"
            held.edits = list(dict.fromkeys((*held.edits, *finding.edits)))
        return held

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as JSON. A reader sees the old file or the new one, never a part."""
        self._save(Path(path))

    def _save(self, path: Path, **extras: object) -> None:
        findings = [
            dataclasses.asdict(f) | {"outcome": f.outcome.name.lower()} for f in self.findings
        ]
        stored = {"version": FORMAT_VERSION, **extras, "findings": findings}
        text = json.dumps(stored, indent=2) + "\n"
        if path.parent in (Path("/dev"), Path("/dev/fd")) or (path.exists() and not path.is_file()):
            with path.open("a", encoding="utf-8") as stream:  # a pipe or a device stays what it is
                stream.write(text)
            return
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8")

    @classmethod
    def _load(cls, path: Path) -> "Report":
        stored = json.loads(path.read_text(encoding="utf-8"))
        if stored["version"] != FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {stored['version']}: upgrade trainer-plugins"
            )
        report = cls()
        for fields in stored["findings"]:
            fields["operands"] = [Operand(**operand) for operand in fields["operands"]]
            fields["edits"] = list(map(_edit_from, fields.get("edits", ())))
            fields.pop("outcome", None)  # it follows from the others
            report._add(Finding(**fields))
        return report


def _edit_from(fields: dict[str, Any]) -> Edit:
    fields["fallback"] = _edit_from(fields["fallback"]) if fields.get("fallback") else None
    return Edit(**fields)
