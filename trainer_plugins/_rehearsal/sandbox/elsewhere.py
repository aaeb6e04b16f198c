"""Decides which programs may reach the network, and stands in for those that act elsewhere."""

import itertools
import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..folder import RunFolder
from ..programs import run_the_real_one
from .effects import withhold
from .permissions import Host, Permissions
from .reads import is_the_hub

# The only programs that may connect, each with the arguments by which it would send something.
READERS = {
    "curl": r"-[fsSLkvig#]*[dFTKQ].*|--(data.*|form.*|json|upload-file|url-query|config|quote)"
    r"|--mail-.*"
    r"|(-[fsSLkvig#]*X|--request) ?(?!(GET|HEAD)$)[A-Za-z]+",
    "wget": r"--(post-|body-).*|--method[ =](?!(GET|HEAD)$).*",
    "git": r"push|send-pack|send-email|pre-push",
    "uv": r"publish",
    "aria2c": r"(?!)",
    "rsync": r"[^/ -][^/ ]*:.*",
}
_FETCHERS = ("curl", "wget", "aria2c")  # A query in one of their addresses sends something too.
_QUERY = re.compile(r"(--url=)?[\w.:@\[\]-]+(/[^? ]*)?\?.+", re.S)
# These could not connect anyway. A stand-in lets the job go on, where the program would fail.
ACTORS = """
    aws gsutil gcloud az azcopy rclone s3cmd s5cmd ossutil ssh scp sftp gh
    sbatch srun salloc scancel scontrol qsub qdel bsub bkill kubectl helm docker podman sky
    runpodctl vastai mail mailx sendmail sudo shutdown poweroff reboot halt systemctl crontab at
""".split()  # noqa: SIM905
# Where the kernel cannot show us connections, only these run, beside Python's own programs.
LOCAL = """
    sh bash dash zsh env xargs nohup nice time timeout sleep test [ true false echo printf expr seq
    bc cat head tail wc sort uniq cut tr sed awk gawk grep egrep diff cmp jq yq find ls stat du df
    file basename dirname realpath readlink pwd which mktemp ln chmod rm rmdir mv cp tee mkdir touch
    tar gzip gunzip zcat zip unzip xz bzip2 zstd split shuf md5sum sha256sum shasum base64 date
    hostname uname id whoami nproc ps pgrep free sysctl getconf lscpu sw_vers tput stty printenv
    ld ldd ldconfig objdump as cc c++ gcc g++ clang clang++ xcrun make cmake ninja ffmpeg ffprobe
    sox nvidia-smi nvcc conda pyenv
""".split()  # noqa: SIM905


def acts_elsewhere(words: Sequence[str], permissions: Permissions) -> bool:
    """Whether that command line would change something beyond this machine's files."""
    name, arguments = os.path.basename(words[0]), words[1:]
    if name not in READERS:
        return name in ACTORS
    pairs = map(" ".join, itertools.pairwise(arguments))
    sends = any(re.fullmatch(READERS[name], text, re.S) for text in (*arguments, *pairs))
    hosts = list(_hosts(arguments))
    if name in _FETCHERS and any(map(_QUERY.fullmatch, arguments)):
        sends |= not (hosts and all(map(is_the_hub, hosts)))
    return sends and not (hosts and all(map(permissions.allows, hosts)))


def _hosts(arguments: Sequence[str]) -> Iterator[Host]:
    for word in arguments:
        if re.match(r"https?://(\S+@)?[\w.-]+(:\d{1,5})?([/?]|$)|localhost\b|127\.0\.0\.1\b", word):
            yield Host.of_url(word)


def names_to_stand_in_for(path: str, *, is_supervised: bool) -> set[str]:
    """Only installed programs, since scripts ask `which` to learn where they are."""
    folders = [folder for folder in map(Path, path.split(os.pathsep)) if folder.is_dir()]
    if is_supervised:
        return {name for name in (*READERS, *ACTORS) if shutil.which(name, path=path)}
    installed = {program.name for folder in folders for program in folder.glob("*")}
    pythons = {name for name in installed if re.match(r"python|pip", name)}
    pythons |= {*os.listdir(Path(sys.executable).parent)} - {*READERS, *ACTORS}
    return installed - pythons - {*LOCAL}


def main(folder: RunFolder, words: list[str]) -> int | str:
    name, permissions = words[0], folder.get(Permissions) or Permissions()
    if name in READERS and not acts_elsewhere(words, permissions):
        return run_the_real_one(folder, words)
    host = next(_hosts(words[1:]), None) if name in READERS else None
    withhold(folder, f"`{name}`", host.name if host else None)
    if name in READERS or name in ACTORS:
        return 0
    print(f"trainer-plugins: {name} is not run: nothing here keeps it offline", file=sys.stderr)
    return 126  # a shell's status for a program that cannot be run


if __name__ == "__main__":
    sys.exit(main(RunFolder(Path(sys.argv[1])), sys.argv[2:]))
