"""Explains a model or a process that is set up in a way that cannot train on GPUs."""

import re
from pathlib import Path

from trainer_plugins._core.findings.ledger import Explanation
from trainer_plugins._core.frames import raised_at

from .evidence import Evidence

_THROUGH_A_WRAPPER = re.compile(r"'(Distributed)?DataParallel' object has no attribute '(\w+)'")
# A class of ours, or the way in which torch stores a simulated tensor, says nothing of the job.
_NOT_A_WEIGHT = re.compile(
    r"[Uu]nsupported (?:global: )?GLOBAL (?!trainer_plugins|torch\._utils)(\S+)"
)
_LIBRARIES = ("transformers", "accelerate", "peft", "trl")
_GPU_ONLY = re.compile(
    r"(?i:deepspeed|fsdp|bitsandbytes|bnb|quantiz|flash.?att|attn_impl|liger|vllm)|ZeRO"
)
_CAUSES = {
    r"loaded with `device_map|device_ids and output_device arguments only work"
    r"|on multiple devices in|on a different device than the one you're training": (
        "the cause is the device_map of from_pretrained(). Each rank needs the whole model on its "
        'own GPU: remove it, or pass device_map={"": accelerator.local_process_index}'
    ),
    r"expected device meta|modules offloaded to cpu or disk|CPU or disk offload": (
        "the cause is a device_map that offloads layers to the host or the disk, and those cannot "
        "be trained. Put every layer on a GPU: quantise the model, or shard it with FSDP or ZeRO"
    ),
    "tf32 requires Ampere": (
        "this GPU has no TF32: turn tf32 off, or take an Ampere card or a later one"
    ),
    "invalid device ordinal": (
        "choose devices from torch.cuda.device_count() or LOCAL_RANK. If the real machine has "
        "more, check with --devices N"
    ),
    "module must have its parameters and buffers on device"
    "|must be on the same type of devices|only works? with .* modules": (
        "move the whole model to the wrapper's first device before wrapping it"
    ),
    "Caught StopIteration in replica": (
        "a replica of nn.DataParallel has no parameters(): take the device and dtype from the "
        "input, or launch with torchrun"
    ),
    "purely quantized models|cannot cast a bitsandbytes"
    "|is not supported for (quantized|`?[48]-bit)": (
        "quantised weights are frozen and cannot be cast: train adapters on them, and choose "
        "the dtype in from_pretrained()"
    ),
    "Cannot flatten integer dtype|Must flatten tensors with uniform": (
        "FSDP joins a module's weights into one tensor, so they need one floating dtype and, "
        "without use_orig_params, one requires_grad. With QLoRA, set bnb_4bit_quant_storage to "
        "the model's dtype"
    ),
    "only Tensors of floating point.* can require grad": (
        "quantised weights are frozen: set requires_grad on floating-point parameters only"
    ),
}


def explain(evidence: Evidence) -> Explanation | None:
    match = _THROUGH_A_WRAPPER.search(evidence.text)
    inner = getattr(getattr(evidence.error, "obj", None), "module", None)
    if match and (inner is None or hasattr(inner, match[2])):
        return evidence.explained(
            f"on more than one GPU the model is wrapped: read `{match[2]}` from self.model in a "
            "Trainer, or from accelerator.unwrap_model(model)"
        )
    if match := _NOT_A_WEIGHT.search(evidence.text):
        return evidence.explained(
            "save only tensors and Python's own types, as state_dict() and float() give them. For "
            "a file that you trust, pass weights_only=False",
            f"torch.load() refuses the {match[1]} in this file: since torch 2.6 it loads only "
            "weights by default",
        )
    return evidence.first_match(_CAUSES) or _refused_by_a_library(evidence)


def _refused_by_a_library(evidence: Evidence) -> Explanation | None:
    """A library's own rule for a feature that a laptop cannot run."""
    package, instruction = raised_at(evidence.error)
    is_refusal = package in _LIBRARIES and instruction == "RAISE_VARARGS"
    if not is_refusal or isinstance(evidence.error, ImportError | OSError):
        return None
    code = evidence.frames()[-1][0].f_code
    words = re.sub(r"\S*/\S*", "", evidence.text)  # a model's name or path may hold any of them
    if not _GPU_ONLY.search(f"{Path(code.co_filename).stem} {code.co_name} {words}"):
        return None
    problem = " ".join(evidence.text.split())[:600]
    return evidence.explained(f"change the settings that {package} names", problem)
