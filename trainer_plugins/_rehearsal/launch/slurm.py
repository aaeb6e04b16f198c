"""Runs a SLURM batch file on this machine, with stand-ins for `srun`, `scontrol` and `module`."""

import collections
import os
import re
import shlex
import shutil
import sys
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from trainer_plugins._core.notes import detail, note
from trainer_plugins._core.ranks import MARK, RANKS_PER_MACHINE, SLURM_SIZES
from trainer_plugins._core.yaml_files import ConfigError

from ..folder import RunFolder
from ..programs import add_programs

_DIRECTIVE = re.compile(r"^#SBATCH[ \t]+(.*)", re.MULTILINE)
_LAUNCHER = re.compile(r"\b(torchrun|torch\.distributed\.\w+|accelerate\s+launch|deepspeed\s)")
_USES_PYTHON = re.compile(r"python|\.py\b|\.sh\b")
_SHORT = {"N": "nodes", "n": "ntasks", "c": "cpus-per-task", "G": "gpus", "J": "job-name"}
_SHORT |= {"a": "array", "D": "chdir"}
# These take no value, or one only after "=". Any other option is followed by its value.
_SWITCHES = """
    l u K v Q O s k E H I X Z label unbuffered kill-on-bad-exit verbose quiet overcommit hold
    oversubscribe preserve-env immediate disable-status exclusive overlap exact whole pty multi-prog
    requeue parsable contiguous test-only spread-job use-min-nodes reboot nice get-user-env x11
    propagate bcast compress quit-on-interrupt ignore-pbs container-writable container-readonly
    container-remap-root container-mount-home container-entrypoint
"""
# What torchrun tells its ranks, and srun does not.
_TORCHRUNS = """
    RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE ROLE_RANK
    ROLE_WORLD_SIZE MASTER_ADDR MASTER_PORT TORCHELASTIC_USE_AGENT_STORE TORCHELASTIC_RUN_ID
"""
_SBATCHS_SWITCHES = ("W", "wait")  # With srun they take seconds.
_BINDINGS = ("gpus-per-task", "ntasks-per-gpu", "gpu-bind", "tres-bind")  # of GPUs to tasks
Options = dict[str, str]  # by their long names


class Allocation(NamedTuple):
    nodes: int
    tasks: int
    gpus_per_node: int


def is_a_batch_file(path: Path) -> bool:
    is_a_script = path.suffix in ("", ".sh", ".slurm", ".sbatch", ".job") and path.is_file()
    return is_a_script and bool(_DIRECTIVE.search(path.read_text(errors="replace")))


def command_for(name: str, arguments: list[str]) -> list[str]:
    """`name` is sbatch or srun."""
    return [sys.executable, "-m", __spec__.name, "", name, *arguments]


def _parse(words: list[str], more_switches: Collection[str] = ()) -> tuple[Options, list[str]]:
    """The options, and the command that follows them."""
    options, words = {}, list(words)
    while words and words[0].startswith("-") and (word := words.pop(0)) != "--":
        is_long = word.startswith("--")
        name, value = word[2:].partition("=")[::2] if is_long else (word[1:2], word[2:])
        is_a_switch = name in (*_SWITCHES.split(), *more_switches) or name.startswith("no-")
        if words and not (value or is_a_switch or word.endswith("=")):
            value = words.pop(0)
        options[_SHORT.get(name, name)] = value
    return options, words


def _directives(path: Path) -> Options:
    """sbatch reads them only as far as the first command."""
    if b"\r" in (content := path.read_bytes()):
        raise ConfigError(f"{path} has carriage returns, which sbatch refuses: run dos2unix on it")
    text = content.decode(errors="replace")
    options: Options = {}
    for line in _DIRECTIVE.findall(re.split(r"(?m)^[ \t]*[^#\s]", text, maxsplit=1)[0]):
        try:
            options |= _parse(shlex.split(line, comments=True), _SBATCHS_SWITCHES)[0]
        except ValueError as error:
            raise ConfigError(f"{path}: #SBATCH {line}: {error}") from None
    return options


def _count(text: str | None) -> int:
    """Returns the count in "4", "2-4" or "a100:8", or 0 if there is none."""
    number = re.search(r"(?:^|:)(\d+)(?:-\d+)?$", text or "")
    return int(number[1]) if number else 0


def _allocation(options: Options, outer: Allocation) -> Allocation:
    counts = collections.Counter({name: _count(value) for name, value in options.items()})
    nodes, per_node = counts["nodes"] or outer.nodes, counts["ntasks-per-node"]
    tasks = counts["ntasks"] or nodes * (per_node or max(outer.tasks // outer.nodes, 1))
    nodes = min(nodes, tasks)
    resources = options.get("gres", "").split(",")
    gpus = sum(_count(each) or 1 for each in resources if each.partition(":")[0] == "gpu")
    gpus = gpus or counts["gpus-per-node"] or counts["gpus"] // nodes
    gpus = gpus or counts["gpus-per-task"] * tasks // nodes or outer.gpus_per_node
    return Allocation(nodes, tasks, gpus)


def _variable(option: str) -> str:
    return f"SLURM_{option.replace('-', '_').upper()}"


def _export(options: Options) -> None:
    """Only its assignments count, since our own variables must reach the job whatever it says."""
    parts = options.get("export", "").split(",")
    os.environ.update(part.partition("=")[::2] for part in parts if "=" in part)


def _sbatch(words: list[str]) -> None:
    options, command = _parse(words, _SBATCHS_SWITCHES)
    if not command or not Path(command[0]).is_file():
        raise ConfigError(f"sbatch needs a batch file, and got {shlex.join(words)!r}")
    options = _directives(Path(command[0])) | options
    _export(options)
    job = _allocation(options, Allocation(1, 1, 0))
    variables = {
        **dict.fromkeys(("JOB_ID", "JOBID"), 1),
        **dict.fromkeys(("JOB_NODELIST", "NODELIST"), "127.0.0.1"),
        **dict.fromkeys(("NNODES", "JOB_NUM_NODES"), job.nodes),
        **dict.fromkeys(("NTASKS", "NPROCS"), job.tasks),
        **dict.fromkeys(("GPUS_ON_NODE", "GPUS_PER_NODE"), job.gpus_per_node),
        **dict.fromkeys(("PROCID", "LOCALID", "NODEID"), 0),
        "NTASKS_PER_NODE": job.tasks // job.nodes,
        "CPUS_PER_TASK": options.get("cpus-per-task", 1),
        "JOB_NAME": options.get("job-name", Path(command[0]).name),
        "SUBMIT_DIR": os.getcwd(),
    }
    if "array" in options:
        variables |= {"ARRAY_JOB_ID": 1, "ARRAY_TASK_ID": re.split(r"\D", options["array"])[0]}
    os.environ.update({f"SLURM_{name}": str(value) for name, value in variables.items()})
    os.environ.update({_variable(name): options[name] for name in _BINDINGS if name in options})
    if job.gpus_per_node:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(max(job.gpus_per_node, 2))))
    detail(f"{command[0]} runs on this machine, and not through SLURM", stand_in="SLURM")
    folder = RunFolder(Path(os.environ[MARK]))
    add_programs(folder, ("srun", "scontrol", "module"), __spec__.name)
    script = os.path.abspath(command[0])
    first_line = Path(script).read_text(errors="replace").partition("\n")[0]
    shell = first_line[2:].strip().split(maxsplit=1) if first_line.startswith("#!") else ["bash"]
    if not shutil.which(shell[0]):
        note(f"{shell[0]} is not on this machine, so bash runs {command[0]}")
        shell = ["bash"]
    os.chdir(options.get("chdir", "."))
    os.execvp(shell[0], [*shell, script, *command[1:]])


def _srun(words: list[str]) -> None:
    (options, command), names = _parse(words), ("NNODES", "NTASKS", "GPUS_ON_NODE")
    outer = Allocation(*(int(os.environ.get(f"SLURM_{name}", 1)) for name in names))
    step = _allocation(options, outer)
    _export(options)
    scripts = (Path(word) for word in command if word.endswith(".sh") and os.path.isfile(word))
    text = " ".join([*command, *(script.read_text(errors="replace") for script in scripts)])
    if step.tasks == 1 or _LAUNCHER.search(text) or not _USES_PYTHON.search(text):
        os.execvp(command[0], command)  # a launcher starts the ranks of all nodes by itself
    # torchrun starts the tasks. Each then gets SLURM's variables, and the batch file's own.
    if any(name in options or _variable(name) in os.environ for name in _BINDINGS):
        os.environ[RANKS_PER_MACHINE] = "1"  # Each task may know its own GPU as cuda:0.
    os.environ[SLURM_SIZES] = f"{step.nodes} {step.tasks // step.nodes}"
    hidden = _TORCHRUNS.split()
    if os.environ.get("WORLD_SIZE") == str(step.tasks):  # We may start fewer tasks than that.
        hidden.remove("WORLD_SIZE")
    place = "SLURM_LOCALID=$RANK SLURM_NTASKS_PER_NODE=$WORLD_SIZE SLURM_NNODES=1"
    if step.tasks == step.nodes:  # Each task then plays a node of its own.
        place = (
            "SLURM_NODEID=$RANK SLURM_LOCALID=0 SLURM_NTASKS_PER_NODE=1 SLURM_NNODES=$WORLD_SIZE"
        )
    each = (
        f"export SLURM_PROCID=$RANK SLURM_NTASKS=$WORLD_SIZE SLURM_NPROCS=$WORLD_SIZE {place}; "
        f'unset {" ".join(hidden)}; exec env "$@"'
    )
    command = [*(f"{name}={os.environ[name]}" for name in hidden if name in os.environ), *command]
    sizes = [f"--nnodes={step.nodes}", f"--nproc-per-node={step.tasks // step.nodes}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *sizes, "--no-python"]
    os.execv(sys.executable, [*torchrun, "sh", "-c", each, "srun", *command])


def main(name: str, words: list[str]) -> None:
    if name == "sbatch":
        _sbatch(words)
    elif name == "srun":
        _srun(words)
    elif name == "scontrol" and words[:1] == ["show"] and "hostnames".startswith(words[1]):
        print("127.0.0.1\n" * int(os.environ["SLURM_NNODES"]), end="")
    else:
        detail(f"`{shlex.join([name, *words])}` is skipped")


if __name__ == "__main__":
    main(sys.argv[2], sys.argv[3:])
