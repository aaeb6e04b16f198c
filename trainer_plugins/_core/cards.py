"""Lists the GPUs that `check --gpu` knows, and reads and prints sizes of memory."""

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
        """Whether it has native bfloat16, TF32 and flash attention."""
        return self.capability >= (8, 0)


ANY_CARD = Card("Simulated accelerator", 80 * GIB, (8, 0))
# Each card's key, torch's name for it, the GB on its box, the GiB that torch has, its capability.
_TABLE = (
    ("t4", "Tesla T4", 16, 14.56, (7, 5)),
    ("v100-16gb", "Tesla V100-SXM2-16GB", 16, 15.77, (7, 0)),
    ("v100-32gb", "Tesla V100-SXM2-32GB", 32, 31.73, (7, 0)),
    ("a10", "NVIDIA A10", 24, 22.06, (8, 6)),
    ("a10g", "NVIDIA A10G", 24, 21.98, (8, 6)),
    ("l4", "NVIDIA L4", 24, 21.95, (8, 9)),
    ("a40", "NVIDIA A40", 48, 44.34, (8, 6)),
    ("l40", "NVIDIA L40", 48, 44.39, (8, 9)),
    ("l40s", "NVIDIA L40S", 48, 44.39, (8, 9)),
    ("a100-40gb", "NVIDIA A100-SXM4-40GB", 40, 39.38, (8, 0)),
    ("a100-80gb", "NVIDIA A100-SXM4-80GB", 80, 79.14, (8, 0)),
    ("h100", "NVIDIA H100 80GB HBM3", 80, 79.10, (9, 0)),
    ("h200", "NVIDIA H200", 141, 139.72, (9, 0)),
    ("b200", "NVIDIA B200", 180, 178.35, (10, 0)),
    ("rtx-3090", "NVIDIA GeForce RTX 3090", 24, 23.56, (8, 6)),
    ("rtx-4090", "NVIDIA GeForce RTX 4090", 24, 23.52, (8, 9)),
    ("rtx-5090", "NVIDIA GeForce RTX 5090", 32, 31.36, (12, 0)),
    ("rtx-a6000", "NVIDIA RTX A6000", 48, 47.40, (8, 6)),
)
CARDS = {key: Card(name, int(gib * GIB), capability) for key, name, _, gib, capability in _TABLE}
_SOLD_AS = {row[0]: row[2] for row in _TABLE}
_SIZE = re.compile(r"(\d{1,7}(?:\.\d+)?) *([mg])(ib|b)?")
_SIZE_IN_A_NAME = re.compile(r"(?<![a-z\d])(\d{1,3}) ?g(?:i?b)?(?![a-z\d])")
_FILLER = re.compile(r"nvidia|geforce|tesla|rtx|sxm\d?|pcie|hbm\de?|[\s_()-]")


def find_card(text: str) -> Card:
    """The card of that name, or an A100 of that size."""
    if size := _SIZE.fullmatch(text.strip().lower()):
        memory = int(float(size[1]) * (GIB if size[2] == "g" else MIB))
        if size[2] == "g" and size[3] != "ib":  # as on a box, which promises more than torch gets
            sold = (CARDS[key].memory for key, gb in _SOLD_AS.items() if gb == float(size[1]))
            memory = min(sold, default=int(float(size[1]) * 10**9))
        if memory < GIB:
            raise ValueError(f"{text!r} is under 1 GiB, which CUDA needs for itself")
        return Card(f"{size[0].upper().replace('IB', 'iB')} GPU", memory, ANY_CARD.capability)
    keys = [key for key in CARDS if _plain(key) == _plain(text)]
    if size := _SIZE_IN_A_NAME.search(text.lower()):
        keys = [key for key in keys if _SOLD_AS[key] == int(size[1])]
    if len(keys) > 1:
        raise ValueError(f"{text!r} comes in two sizes: say {' or '.join(keys)}")
    if not keys:
        raise ValueError(
            f"{text!r} is neither a size, such as 24GiB, nor one of {', '.join(CARDS)}"
        )
    return CARDS[keys[0]]


def _plain(name: str) -> str:
    return _FILLER.sub("", _SIZE_IN_A_NAME.sub("", name.lower()))


def in_gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB / 10 else f"{size / MIB:.1f} MiB"


def parse_size(text: str) -> int:
    """Such as 16GiB, 16G, which is the same, or 16GB, which is in powers of ten."""
    size = _SIZE.fullmatch(text.strip().lower())
    if size is None or not float(size[1]):
        raise ValueError(f"{text!r} is not a size, such as 16GiB or 800MiB")
    unit = 1000 if size[3] == "b" else 1024
    return int(float(size[1]) * unit ** (3 if size[2] == "g" else 2))
