"""Finds the rounds of a loop whose optimizers step at different rates, as a GAN's often do."""

import dataclasses

_LONGEST_REST = 16  # steps. To wait for an optimizer that rests longer would make each jump slow.


@dataclasses.dataclass
class _Optimizer:
    counters: set[object]  # those that have risen with each of its steps, and with no other
    latest: int = -1  # the loop's step in which it last took part
    rest: int = 0  # the most steps in a row that the loop took without it


class Rounds:
    """Tells which optimizer's steps a loop's jumps must go by.

    A count of a generator's updates stands still in most steps, like a count of bad batches, which
    no jump raises. So if a count rises only with an optimizer that rests, the one that rests
    longest becomes the `leader`. From one of its steps to the next, every count rises evenly. Other
    loops have no leader, since each jump would have to run two whole rounds.
    """

    def __init__(self) -> None:
        self.leader: int | None = None
        self.stepped: set[int] = set()  # the optimizers of the running step, by their `id`
        self.risen: set[object] = set()  # the keys of its counters
        self._risen_before: set[object] = set()
        self._optimizers: dict[int, _Optimizer] = {}
        self._steps = 0

    def end_step(self) -> bool:
        """Returns whether a round ends with this step. The leader may have changed."""
        from trainer_plugins._core import peers  # The job must be the first to import torch.

        for key in self.stepped:
            self._optimizers.setdefault(key, _Optimizer(self.risen - self._risen_before))
        for key, each in self._optimizers.items():
            if key in self.stepped:
                each.rest = max(each.rest, self._steps - each.latest - 1)
                each.counters, each.latest = each.counters & self.risen, self._steps
            else:
                each.rest = max(each.rest, self._steps - each.latest)
                each.counters -= self.risen
        rests = {key: x.rest for key, x in self._optimizers.items() if 0 < x.rest <= _LONGEST_REST}
        # Ranks must jump alike, and one alone may keep a count.
        is_counted = peers.has_peers() or any(self._optimizers[key].counters for key in rests)
        self.leader = max(rests, key=rests.__getitem__) if rests and is_counted else None
        ends_a_round = self.leader is None or self.leader in self.stepped
        self._risen_before, self.risen, self.stepped = self.risen, set(), set()
        self._steps += 1
        return ends_a_round
