"""Stands in for the few programs by which a job's shell script changes files or launches ranks."""

import os
import shlex
import shutil
import sys
from pathlib import Path

_PROGRAMS = ("rm", "mv", "cp", "tee", "deepspeed")


def path_with_our_programs() -> str:
    """PATH, with this environment's programs last, in case it is not activated."""
    return os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])


def search_path(directory: Path) -> str:
    """PATH for a job, with the stand-ins first."""
    folder = directory / "bin"
    folder.mkdir(parents=True, exist_ok=True)
    for name in _PROGRAMS:
        command = shlex.join([sys.executable, "-m", __spec__.name, name, str(folder)])
        (folder / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder / name).chmod(0o755)
    return os.pathsep.join([str(folder), path_with_our_programs()])


def _deepspeed(arguments: list[str]) -> None:
    import argparse

    parser = argparse.ArgumentParser(prog="deepspeed")
    parser.add_argument("--num_gpus", "--num_accelerators", default="gpu")
    for flag in ("include", "exclude", "hostfile", "num_nodes", "master_port", "master_addr"):
        parser.add_argument(f"--{flag}", *[f"-{flag[0]}"] * flag.endswith("clude"))
    for flag in ("module", "no_local_rank"):
        parser.add_argument(f"--{flag}", action="store_true")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args(arguments)
    python = shlex.join([sys.executable, *["-m"] * options.module])
    rank = "" if options.no_local_rank else "--local_rank=$LOCAL_RANK"
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={options.num_gpus}",
    ]
    each = ["sh", "-c", f'exec {python} "$0" {rank} "$@"', *options.command]
    os.execv(sys.executable, [*launcher, "--no-python", *each])


def _emulate(name: str, flags: str, paths: list[str]) -> None:
    """Python's functions are diverted in this process, as in any of the job's."""
    if name == "tee":
        files = [sys.stdout.buffer, *(open(p, "ab" if "a" in flags else "wb") for p in paths)]  # noqa: SIM115
        while chunk := os.read(0, 65536):
            for file in files:
                file.write(chunk)
                file.flush()
    elif name == "rm":
        for path in (path for path in paths if "f" not in flags or os.path.lexists(path)):
            is_tree = "r" in flags.lower() and os.path.isdir(path) and not os.path.islink(path)
            (shutil.rmtree if is_tree else os.unlink)(path)
    else:
        *sources, last = paths
        for source in sources:
            target = (
                os.path.join(last, os.path.basename(source.rstrip("/")))
                if os.path.isdir(last)
                else last
            )
            if "n" in flags and os.path.lexists(target):
                continue
            if name == "mv":
                os.replace(source, target)
            elif os.path.isdir(source):
                shutil.copytree(source, target, dirs_exist_ok=True)
            else:
                shutil.copy(source, target)


def main(name: str, folder: str, *arguments: str) -> str | None:
    if name == "deepspeed":
        return _deepspeed(list(arguments))  # type: ignore[func-returns-value]
    if not (Path(folder).parent / "marks").exists():  # --allow-writes
        path = os.pathsep.join(p for p in os.environ["PATH"].split(os.pathsep) if p != folder)
        os.execv(shutil.which(name, path=path) or name, [name, *arguments])
    long = {"--recursive": "-r", "--force": "-f", "--append": "-a", "--no-clobber": "-n"}
    options = [long.get(word, word) for word in arguments if word.startswith("-")]
    flags = "".join(word[1:] for word in options if not word.startswith("--"))
    if set(flags) & set("tT") or any(word.startswith("--target") for word in options):
        return f"trainer-plugins: {name} with a target flag cannot be diverted: use --allow-writes"
    try:
        _emulate(name, flags, [word for word in arguments if not word.startswith("-")])
    except (OSError, ValueError) as error:
        return f"{name}: {error}"
    return None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
