"""Makes all ranks fail together."""

import datetime
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from trainer_plugins._core.groups import world_size

from ._tensors import own_rank

Result = TypeVar("Result")


class Ranks:
    """Lets the ranks talk through a gloo group of their own, which has a time limit.

    A rank that fails may leave the others waiting in the model's own groups, so those will not do.
    """

    def __init__(self, timeout: float) -> None:
        self.count = world_size()
        self.own = own_rank() if self.count > 1 else 0
        limit = datetime.timedelta(seconds=timeout)
        self._group = dist.new_group(backend="gloo", timeout=limit) if self.count > 1 else None

    def __enter__(self) -> "Ranks":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._group is not None:
            dist.destroy_process_group(self._group)

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.count
        if self._group is not None:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def together(self, action: Callable[[], Result]) -> Result:
        """Run `action` on each rank. If it raises on one, it raises on all."""
        try:
            result = action()
        except Exception as error:
            try:
                self.gather(
                    f"[rank{self.own}] {traceback.format_exception_only(error)[-1].strip()}"
                )
            except RuntimeError:
                # The others wait for this rank inside a collective. Its exit ends that wait.
                raise error from None
            raise
        if errors := list(filter(None, self.gather(None))):
            raise AssertionError("\n".join(errors))
        return result
