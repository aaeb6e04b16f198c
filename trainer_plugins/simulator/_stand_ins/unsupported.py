"""Turns the error of a library that needs a real GPU into a message that says so."""

import linecache
import re
import traceback
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from trainer_plugins._core.accelerators import VENDOR_PACKAGES
from trainer_plugins._core.foreign import Function, TrainingArguments
from trainer_plugins._core.frames import is_raised_by_user, package_of
from trainer_plugins._core.stand_ins import CHECK_ARGUMENTS, FROM_PRETRAINED, StandIn

from .._state import SimulatorError, machine
from .driver import step_behind
from .packages import NotStoodIn

_WAYS_AROUND = {
    "bitsandbytes": "Check the script without quantisation or an 8-bit optimizer",
    "DeepSpeed": "Check the script without its DeepSpeed config; --ranks N runs it under DDP",
    "vLLM": "Check the script with use_vllm=False, or without its own calls of it",
    "Triton": "Check the script with its Triton kernels turned off",
    "liger_kernel": "It is written in Triton: check the script with use_liger_kernel=False",
    "flash_attn": "Ask transformers for it with attn_implementation, which then runs as SDPA",
}
# The frameworks that turn Triton kernels on by themselves, and how to stop that.
_TRITON_OPTIONS = {"axolotl": "set lora_mlp_kernel, lora_qkv_kernel and lora_o_kernel to false"}
# What code says that sees through the disguise, and what we say in its place.
_DEMANDS_OF_CUDA = {
    r"_share_\w+: only available on CPU": (
        "a GPU's tensor cannot be sent to another process in the simulator."
    ),
    "(?s)Traceback of TorchScript.*"
    "(NVIDIA driver|CUDA error|'CUDA' backend|(?i:(with|for) CUDA))": (
        "TorchScript code that names CUDA cannot be simulated. Take the device from a tensor "
        "there, or check the script with PYTORCH_JIT=0."
    ),
    r"(?i)\b(be a|only|expected( a)?) cuda (device|tensor)": (
        "code that tests for CUDA inside torch or C++ cannot be simulated: {error!r}{place}. "
        "Check the script without that call."
    ),
}
_WITHOUT_A_STAND_IN = (
    *("Unsloth", "vLLM", "SGLang", "Triton", "xformers", "apex", "transformer_engine", "megatron"),
    *("auto_gptq", "gptqmodel", "awq", "mamba_ssm", "causal_conv1d", "flashinfer", "cupy"),
    *VENDOR_PACKAGES,
)


def _cannot_simulate(name: str, packages: Collection[str | None] = ()) -> SimulatorError:
    """`packages` are those on the way to the error."""
    way = _WAYS_AROUND.get(name, "Check the script without it")
    if name == "Triton":
        for package in _TRITON_OPTIONS.keys() & packages:
            way += f": {_TRITON_OPTIONS[package]}"
    return SimulatorError(f"{name} cannot be simulated: it needs real hardware. {way}.")


def _also_imported(files: Iterable[str], first: str) -> list[str]:
    """Returns the other such libraries that the user's files import, so one run names them all."""
    text = "".join("".join(linecache.getlines(file)) for file in files if not package_of(file))
    imports = " ".join(re.findall(r"^\s*(?:import\s+[\w., ]+|from\s+\w+)", text, re.MULTILINE))
    others = (name for name in _WITHOUT_A_STAND_IN if name != first)
    return [name for name in others if re.search(rf"[ ,]{name}\b", imports, re.I)]


def as_simulator_error(error: BaseException) -> SimulatorError | None:
    """What to say instead of `error`, if the simulation is its cause and not the script."""
    if isinstance(error, SimulatorError):
        return error
    frames = traceback.extract_tb(error.__traceback__)
    users = [f" at {f.filename}:{f.lineno}" for f in frames if not package_of(f.filename)]
    place, is_the_jobs_own = "".join(users[-1:]), is_raised_by_user(error)
    for pattern, message in _DEMANDS_OF_CUDA.items():
        if re.search(pattern, str(error)) and not is_the_jobs_own:
            return SimulatorError(message.format(error=error, place=place))
    packages = {package_of(frame.filename) for frame in frames}
    is_lacking = isinstance(error, ImportError | NotStoodIn)
    for name in (*_WAYS_AROUND, *_WITHOUT_A_STAND_IN):
        if (is_lacking and re.search(rf"\b{name}\b", str(error), re.I)) or name.lower() in packages:
            others = _also_imported({frame.filename for frame in frames}, name)
            more = f" Nor can {', '.join(others)}, which the script imports too." if others else ""
            if is_lacking and name.lower() in machine.offered_packages:
                return SimulatorError(f"{name} is simulated only in part: {error}.{more}")
            return SimulatorError(f"{_cannot_simulate(name, packages)}{more}")
    if step := step_behind(error, frames):
        return SimulatorError(f"the script raised {error!r}{place}, after it had {step}.")
    if callers := [i for i, frame in enumerate(frames) if package_of(frame.filename) != "torch"]:
        caller, *below = frames[callers[-1] :]
        in_cuda = any(Path(frame.filename).parts[-3:-1] == ("torch", "cuda") for frame in below)
        if in_cuda or str(error).startswith("CUDA error:"):  # a CUDA build raises from C++
            if "import triton\n" in linecache.getlines(caller.filename):  # It prepares a kernel.
                return _cannot_simulate("Triton", packages)
            return SimulatorError(
                f"{caller.filename}:{caller.lineno} uses a part of torch.cuda that cannot be "
                f"simulated: `{caller.line}` raised {error!r}. Check the script without it."
            )
    return as_simulator_error(error.__cause__) if error.__cause__ else None


def _arguments(original: Callable[..., None], args: TrainingArguments) -> None:
    for name, is_used in {
        "DeepSpeed": args.deepspeed,
        "vLLM": getattr(args, "use_vllm", False),
        "liger_kernel": getattr(args, "use_liger_kernel", False),
        "bitsandbytes": re.search("bnb|paged|(?<!torch_)8bit", str(args.optim).lower()),
    }.items():
        if is_used:
            raise _cannot_simulate(name)
    original(args)


def _load(original: Function, *args: object, **kwargs: object) -> object:
    is_quantised = kwargs.get("load_in_4bit") or kwargs.get("load_in_8bit")
    if is_quantised or type(kwargs.get("quantization_config")).__name__ == "BitsAndBytesConfig":
        raise _cannot_simulate("bitsandbytes")
    return original(*args, **kwargs)


STAND_INS = (StandIn(CHECK_ARGUMENTS, _arguments), StandIn(FROM_PRETRAINED, _load))
