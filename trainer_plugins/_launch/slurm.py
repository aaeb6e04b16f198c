"""Runs a SLURM batch file on this machine, with stand-ins for `srun`, `scontrol` and `module`."""

import argparse
import os
import re
import shlex
import socket
import sys
from pathlib import Path
from typing import NamedTuple

from .._base.notes import note
from .._base.yaml_files import ConfigError
from .folder import MARK, RunFolder
from .programs import add_programs

_DIRECTIVE = re.compile(r"^#SBATCH[ \t]+(.*)", re.MULTILINE)
_LAUNCHER = re.compile(r"\b(torchrun|torch\.distributed\.\w+|accelerate\s+launch|deepspeed\s)")
_USES_PYTHON = re.compile(r"python|\.py\b|\.sh\b")
# The options that have a value, of those that people write without "=".
_COUNTS = ("--nodes -N", "--ntasks -n", "--ntasks-per-node", "--cpus-per-task -c", "--gpus -G")
_OTHERS = (
    *("--gres", "--gpus-per-node", "--gpus-per-task", "--job-name -J", "--array -a", "--chdir -D"),
    *("--partition -p", "--time -t", "--output -o", "--error -e", "--nodelist -w", "--account -A"),
    *("--constraint -C", "--qos -q", "--exclude -x", "--dependency -d", "--mem", "--jobid"),
)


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


def _parse(words: list[str], earlier: argparse.Namespace | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="slurm", add_help=False, allow_abbrev=False)
    for flags in (*_COUNTS, *_OTHERS):
        parser.add_argument(*flags.split())
    parser.add_argument("command", nargs=argparse.REMAINDER)
    return parser.parse_known_args(words, earlier)[0]


def _directives(path: Path) -> argparse.Namespace:
    if b"\r" in (content := path.read_bytes()):
        raise ConfigError(f"{path} has carriage returns, which sbatch refuses: run dos2unix on it")
    options = _parse([])
    for line in _DIRECTIVE.findall(content.decode(errors="replace")):
        try:  # each alone, so that an option which we do not know hides no later one
            _parse(shlex.split(line, comments=True), options)
        except ValueError as error:
            raise ConfigError(f"{path}: #SBATCH {line}: {error}") from None
    return options


def _count(text: str | None) -> int:
    """Of "4", "2-4" or "gpu:a100:8". 0 if there is none."""
    number = re.search(r"(?:^|:)(\d+)(?:-\d+)?$", text or "")
    return int(number[1]) if number else 0


def _allocation(options: argparse.Namespace, outer: Allocation) -> Allocation:
    nodes, per_node = _count(options.nodes) or outer.nodes, _count(options.ntasks_per_node)
    tasks = _count(options.ntasks) or nodes * (per_node or max(outer.tasks // outer.nodes, 1))
    nodes = min(nodes, tasks)
    gpus = _count(options.gres) or _count(options.gpus_per_node) or _count(options.gpus) // nodes
    gpus = gpus or _count(options.gpus_per_task) * tasks // nodes or outer.gpus_per_node
    return Allocation(nodes, tasks, gpus)


def _sbatch(words: list[str]) -> None:
    command = _parse(words).command
    if not command or not Path(command[0]).is_file():
        raise ConfigError(f"sbatch needs a batch file, and got {shlex.join(words)!r}")
    options = _parse(words, _directives(Path(command[0])))
    job = _allocation(options, Allocation(1, 1, 0))
    variables = {
        **dict.fromkeys(("JOB_ID", "JOBID"), 1),
        **dict.fromkeys(("JOB_NODELIST", "NODELIST"), "127.0.0.1"),
        **dict.fromkeys(("NNODES", "JOB_NUM_NODES"), job.nodes),
        **dict.fromkeys(("NTASKS", "NPROCS"), job.tasks),
        **dict.fromkeys(("GPUS_ON_NODE", "GPUS_PER_NODE"), job.gpus_per_node),
        **dict.fromkeys(("PROCID", "LOCALID", "NODEID"), 0),
        "NTASKS_PER_NODE": job.tasks // job.nodes,
        "CPUS_PER_TASK": options.cpus_per_task or 1,
        "JOB_NAME": options.job_name or Path(command[0]).name,
        "SUBMIT_DIR": os.getcwd(),
    }
    if options.array:
        variables |= {"ARRAY_JOB_ID": 1, "ARRAY_TASK_ID": re.split(r"\D", options.array)[0]}
    os.environ.update({f"SLURM_{name}": str(value) for name, value in variables.items()})
    if job.gpus_per_node:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(max(job.gpus_per_node, 2))))
    note(f"{command[0]} runs on this machine, and not through SLURM", stand_in="SLURM")
    folder = RunFolder(Path(os.environ[MARK]))
    add_programs(folder, ("srun", "scontrol", "module"), __spec__.name)
    script = os.path.abspath(command[0])
    os.chdir(options.chdir or ".")
    os.execvp("bash", ["bash", script, *command[1:]])


def _srun(words: list[str]) -> None:
    options, names = _parse(words), ("NNODES", "NTASKS", "GPUS_ON_NODE")
    outer = Allocation(*(int(os.environ.get(f"SLURM_{name}", 1)) for name in names))
    step, command = _allocation(options, outer), options.command
    scripts = (Path(word) for word in command if word.endswith(".sh") and os.path.isfile(word))
    text = " ".join([*command, *(script.read_text(errors="replace") for script in scripts)])
    if step.tasks == 1 or _LAUNCHER.search(text) or not _USES_PYTHON.search(text):
        os.execvp(command[0], command)  # a launcher starts the ranks of all nodes by itself
    # Each task is a rank. torchrun starts them, and they meet where the script has said.
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = os.environ.get("MASTER_PORT") or free.getsockname()[1]
    each = (
        f"export MASTER_PORT={shlex.quote(str(port))} SLURM_PROCID=$RANK SLURM_LOCALID=$LOCAL_RANK "
        "SLURM_NTASKS=$WORLD_SIZE SLURM_NTASKS_PER_NODE=$WORLD_SIZE SLURM_NNODES=1; "
        'unset TORCHELASTIC_USE_AGENT_STORE TORCHELASTIC_RUN_ID; exec "$@"'
    )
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
        note(f"`{shlex.join([name, *words])}` is skipped")


if __name__ == "__main__":
    main(sys.argv[2], sys.argv[3:])
