"""Explains an index out of range, which on CUDA is an assert with no line and no value."""

import re

from trainer_plugins._core.findings.ledger import Explanation

from .evidence import Evidence

_OUT_OF_RANGE = re.compile(
    r"(Target|index) (?P<value>-?\d+) is out of bounds(.* with size (?P<size>\d+))?"
    r"|index out of range in self|Class values must be|out of range|out of DATA bounds"
)
_NOT_PROBABILITIES = re.compile("should be between 0 and 1|probability tensor contains")


def explain(evidence: Evidence) -> Explanation | None:
    if not evidence.is_on_the_device() or evidence.tensors is None:
        return None
    if _NOT_PROBABILITIES.search(evidence.text):
        fix = "give it probabilities, as from sigmoid() or softmax(), and look for a NaN before it"
        return evidence.explained(fix, f"{evidence.summary} (a device-side assert on CUDA)")
    match, tensors = _OUT_OF_RANGE.search(evidence.text), evidence.tensors
    indices = [t for t in tensors if str(t.dtype) in ("torch.int32", "torch.int64") and t.numel()]
    is_by_number = len(tensors) == 1 and "Class values" not in evidence.text
    if not match or not indices or is_by_number or "Dimension out of range" in evidence.text:
        return None
    values = next((t for t in tensors if t.is_floating_point() and t.dim()), tensors[0])
    is_label = "Target" in evidence.text
    classes_at = 1 if is_label and values.dim() > 1 else 0
    size = int(match["size"] or values.shape[classes_at])
    low, high = (int(bound) for bound in indices[-1].cpu().aminmax())
    value = int(match["value"] or (low if low < 0 else high))
    what = "label" if is_label else "index"
    problem = f"{what} {value} is outside 0 to {size - 1}, which on CUDA is a device-side assert"
    return evidence.explained(_usual_cause(value, size, is_label), problem)


def _usual_cause(value: int, size: int, is_label: bool) -> str:
    if value == -100:
        return "-100 marks an ignored label, and is no index: mask or clamp it before this line"
    if value < 0:
        return (
            f"if {value} marks an ignored position, use -100 where the labels are made, as in the "
            "collator, or pass it as ignore_index"
        )
    if is_label:
        return f"number the classes from 0, or raise num_labels or the vocabulary above {value}"
    return (
        f"the table has {size} rows. If tokens were added, call "
        "model.resize_token_embeddings(len(tokenizer)); if these are positions, truncate the input"
    )
