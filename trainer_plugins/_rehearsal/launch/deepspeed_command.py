"""Stands in for the `deepspeed` command, with torchrun."""

import argparse
import os
import re
import shlex
import sys

_WITH_A_VALUE = """
    -H/--hostfile --master_port --master_addr --launcher --launcher_args --node_rank --ssh_port
    --min_elastic_nodes --max_elastic_nodes --enable_each_rank_log --autotuning --bind_core_list
    --venv_script --log_level
"""
_SWITCHES = """
    --module --no_python --no_local_rank --no_ssh --no_ssh_check --force_multi --save_pid
    --elastic_training --bind_cores_to_rank -q/--quiet
"""


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="deepspeed")
    parser.add_argument("--num_gpus", "--num_accelerators", default="gpu")
    parser.add_argument("--include", "-i")
    parser.add_argument("--exclude", "-e")
    parser.add_argument("--num_nodes", type=int, default=1)
    for flags in _WITH_A_VALUE.split():
        parser.add_argument(*flags.split("/"))
    for flags in _SWITCHES.split():
        parser.add_argument(*flags.split("/"), action="store_true")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args(arguments)
    python = shlex.join([sys.executable, "-m"] if options.module else [sys.executable])
    python = "" if options.no_python else python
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
