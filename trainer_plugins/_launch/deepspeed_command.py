"""Stands in for the `deepspeed` command, with torchrun."""

import argparse
import os
import re
import shlex
import sys


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="deepspeed")
    parser.add_argument("--num_gpus", "--num_accelerators", default="gpu")
    parser.add_argument("--include", "-i")
    parser.add_argument("--exclude", "-e")
    parser.add_argument("--num_nodes", type=int, default=1)
    for flag in (
        "hostfile",
        "master_port",
        "master_addr",
        "launcher",
        "launcher_args",
        "node_rank",
    ):
        parser.add_argument(f"--{flag}")
    for flag in ("module", "no_local_rank", "no_ssh", "no_ssh_check", "force_multi"):
        parser.add_argument(f"--{flag}", action="store_true")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args(arguments)
    python = shlex.join([sys.executable, "-m"] if options.module else [sys.executable])
    rank = "" if options.no_local_rank else "--local_rank=$LOCAL_RANK"
    nodes, per_node = max(options.num_nodes, 1), options.num_gpus
    if options.include:  # such as worker-0@worker-1:0,2
        hosts = options.include.split("@")
        slots = max(len(re.findall(r"\d+", host.partition(":")[2])) for host in hosts)
        nodes, per_node = len(hosts), slots or per_node
    launcher = ["-m", "torch.distributed.run", f"--nnodes={nodes}", f"--nproc-per-node={per_node}"]
    each = ["sh", "-c", f'exec {python} "$0" {rank} "$@"', *options.command]
    os.execv(sys.executable, [sys.executable, *launcher, "--no-python", *each])


if __name__ == "__main__":
    main(sys.argv[3:])
