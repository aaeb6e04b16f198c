"""Explains a dtype that the device, autocast or NumPy refuses."""

from trainer_plugins._core.findings.ledger import Explanation

from .evidence import Evidence

_ANYWHERE = {
    "unscale FP16 gradients": (
        "the cause is trainable weights in float16 under mixed precision. Load the model in "
        "float32, or cast the trainable parameters to float32, or use bf16"
    ),
    "unsafe to autocast": "pass logits to binary_cross_entropy_with_logits or BCEWithLogitsLoss",
    r"converted to type \S*Half without overflow": (
        "float16 ends at 65504: use torch.finfo(tensor.dtype).min, not a constant such as -1e9"
    ),
    "unsupported ScalarType BFloat16": "NumPy has no bfloat16: call .float() before .numpy()",
}
_ON_THE_DEVICE = _ANYWHERE | {
    "not implemented for '": (
        "there is no kernel for this dtype: cast the operands, as with .float() or .long()"
    ),
    r"(?i)same (dtype|type|scalar type)|expected (scalar type|dtype)|found dtype|dtypes match"
    r"|Input type .* type|result type .* can't be cast|following scalar types|mixed dtype"
    r"|used as indices must be|only supports boolean|to be a boolean tensor": (
        "cast the operands to the dtypes that it asks for. If half precision meets float32, run "
        "the line under torch.autocast"
    ),
}


def explain(evidence: Evidence) -> Explanation | None:
    return evidence.first_match(_ON_THE_DEVICE if evidence.is_on_the_device() else _ANYWHERE)
