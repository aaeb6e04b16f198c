"""Holds what the losses share: the choice of a device, and the error for shapes that do not fit."""

from collections.abc import Iterable

import torch

IGNORE_INDEX = -100


def compute_device(tensors: Iterable[torch.Tensor]) -> torch.device:
    """The first accelerator among the tensors' devices, else the host."""
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))


def shape_error(
    first: str, first_shape: object, second: str, second_shape: object, rule: str
) -> ValueError:
    shapes = f"{first} has shape {first_shape} and {second} has shape {second_shape}"
    return ValueError(f"{shapes}: {rule}")
