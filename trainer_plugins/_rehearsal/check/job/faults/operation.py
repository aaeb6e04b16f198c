"""Explains the mismatches that torch's C++ raises before the simulator sees the call."""

from trainer_plugins._core.findings.ledger import Explanation

from .evidence import Evidence

_CAUSES = {
    r"expected TensorOptions.*device=cpu.*got .*device=(?!cpu)": (
        "torch.LongTensor and its kin take host data only: convert with .long(), .float() or "
        "the like"
    ),
    r"\b(be on the same device|have the same device|expected device)\b"
    r"|Expected tensor to have .* Device": (
        "put the tensors of this line on one device, with .to(accelerator.device)"
    ),
    r"Use Tensor.cpu\(\)": "bring it to the host first, with .cpu()",
}


def explain(evidence: Evidence) -> Explanation | None:
    is_torchs = isinstance(evidence.error, RuntimeError | TypeError | ValueError)
    return evidence.first_match(_CAUSES) if is_torchs else None
