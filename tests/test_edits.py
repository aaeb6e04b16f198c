"""The edits that stand behind fixes."""

import runpy

import pytest
import torch

import kit


def applied(source, edits):
    lines = source.splitlines(keepends=True)
    for edit in sorted(edits, key=lambda edit: (edit.line, edit.column), reverse=True):
        before = lines[edit.line - 1][: edit.column]
        after = lines[edit.end_line - 1][edit.end_column :]
        lines[edit.line - 1 : edit.end_line] = [before + edit.replacement + after]
    return "".join(lines)


def run(source, path, device):
    path.write_text(source, encoding="utf-8")
    names = {"x": torch.arange(3.0, device=device), "h": torch.tensor([3.0, 1.0, 2.0])}
    return runpy.run_path(str(path), names | {"torch": torch})["y"].tolist()


@pytest.mark.parametrize(
    "source",
    [
        "y = -h * x",
        "größe = '日本'; y = x * (h +  1)",
        "y = x * h + x / h",
        "y = torch.cat([\n    x,\n    h.flip(\n        0),  # why\n])",
        "y = (x\n    .sin()\n    .maximum(other=h))",
        "y = torch.cat([x * part for part in (h, h)])",
        "y = x.clone(); y += h",
        "y = x.clone(); y[[2, 1, 0]] = h",
        "y = h[x.long()]",
    ],
)
def test_a_safe_edit_gives_the_cpus_numbers_without_the_plugin(source, device, tmp_path):
    with kit.repairing(device) as report:
        run(source, tmp_path / "faulty.py", device)
    edits = [edit for finding in report.findings for edit in finding.edits]
    assert {edit.safe for edit in edits} == {True}
    expected = run(source, tmp_path / "cpu.py", kit.CPU)
    assert run(applied(source, edits), tmp_path / "fixed.py", device) == pytest.approx(expected)


@pytest.mark.parametrize(
    "source",
    [
        "y = h.add_(x)",
        "y = torch.sin(x) * h",
        "parts = [x, h]; y = torch.cat(parts)",
        "y = x.numpy()",
    ],
)
def test_an_edit_that_needs_a_person_is_not_safe(source, device, tmp_path):
    with kit.repairing(device) as report:
        run(source, tmp_path / "faulty.py", device)
    assert [edit.safe for edit in report.findings[0].edits] == [False]
