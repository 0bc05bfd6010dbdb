"""Copy arrays from the host to the device."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def indices_to_device(arrays: Mapping[str, ArrayLike], device: torch.device) -> dict[str, Tensor]:
    """Send several arrays of integers to the device in one copy, as int64, and return them under the same names."""
    on_host = [np.asarray(array, np.int64) for array in arrays.values()]
    joined = to_device(np.concatenate(on_host, axis=None), device)
    pieces = joined.split_with_sizes([array.size for array in on_host])
    tensors = {}
    for name, array, piece in zip(arrays, on_host, pieces):
        tensors[name] = piece if array.ndim == 1 else piece.view(array.shape)
    return tensors
