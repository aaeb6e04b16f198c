"""The GPUs that `check --gpu` knows."""

import re
from typing import NamedTuple

MIB, GIB = 2**20, 2**30


class Card(NamedTuple):
    """`memory` is what torch reports, which is less than the size on the box."""

    name: str
    memory: int
    capability: tuple[int, int]

    @property
    def is_ampere_or_later(self) -> bool:
        """Whether it has bfloat16, TF32 and flash attention."""
        return self.capability >= (8, 0)


ANY_CARD = Card("Simulated accelerator", 80 * GIB, (8, 0))
CARDS = {
    key: Card(name, int(gib * GIB), capability)
    for key, name, gib, capability in (
        ("t4", "Tesla T4", 14.56, (7, 5)),
        ("v100-16gb", "Tesla V100-SXM2-16GB", 15.77, (7, 0)),
        ("v100-32gb", "Tesla V100-SXM2-32GB", 31.73, (7, 0)),
        ("a10", "NVIDIA A10", 22.06, (8, 6)),
        ("a10g", "NVIDIA A10G", 21.98, (8, 6)),
        ("l4", "NVIDIA L4", 21.95, (8, 9)),
        ("a40", "NVIDIA A40", 44.34, (8, 6)),
        ("l40s", "NVIDIA L40S", 44.39, (8, 9)),
        ("a100-40gb", "NVIDIA A100-SXM4-40GB", 39.38, (8, 0)),
        ("a100-80gb", "NVIDIA A100-SXM4-80GB", 79.14, (8, 0)),
        ("h100", "NVIDIA H100 80GB HBM3", 79.10, (9, 0)),
        ("h200", "NVIDIA H200", 139.72, (9, 0)),
        ("b200", "NVIDIA B200", 178.35, (10, 0)),
        ("rtx-3090", "NVIDIA GeForce RTX 3090", 23.56, (8, 6)),
        ("rtx-4090", "NVIDIA GeForce RTX 4090", 23.52, (8, 9)),
        ("rtx-5090", "NVIDIA GeForce RTX 5090", 31.36, (12, 0)),
        ("rtx-a6000", "NVIDIA RTX A6000", 47.40, (8, 6)),
    )
}
_SIZE = re.compile(r"(\d{1,7}(?:\.\d+)?) *([mg])(?:i?b)?")
_FILLER = re.compile(r"nvidia|geforce|tesla|rtx|sxm\d?|pcie|hbm\d|[\s_-]")


def find_card(text: str) -> Card:
    """The card of that name, or an A100 of that size. GB means GiB, as it does on the box."""
    if size := _SIZE.fullmatch(text.strip().lower()):
        memory = int(float(size[1]) * (GIB if size[2] == "g" else MIB))
        if memory < GIB:
            raise ValueError(f"{text!r} is under 1 GiB, which CUDA needs for itself")
        return Card(f"{memory / GIB:g} GiB GPU", memory, ANY_CARD.capability)
    wanted = _plain(text)
    for key, card in CARDS.items():
        if wanted in (_plain(key), _plain(card.name)):
            return card
    if sizes := [key for key in CARDS if key.startswith(f"{wanted}-")]:
        raise ValueError(f"{text!r} comes in two sizes: say {' or '.join(sizes)}")
    raise ValueError(f"{text!r} is neither a size, such as 24GiB, nor one of {', '.join(CARDS)}")


def _plain(name: str) -> str:
    return _FILLER.sub("", name.lower())


def in_gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB / 10 else f"{size / MIB:.0f} MiB"
