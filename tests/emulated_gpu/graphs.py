"""CUDA graphs. A capture works out shapes alone, and notes each operator with the addresses of its tensors."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from .device import HOST, device_of, in_pinned_memory, state, storage_of, tensors_in
from .operators import launch


def _moves(storage: Any) -> int:
    return storage.allocation.moves if hasattr(storage, "allocation") else 0


class _Address:
    """What a graph keeps of a tensor: where it was. That does not keep its memory alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._storage, self._moves = weakref.ref(storage_of(tensor)), _moves(storage_of(tensor))
        self._dtype, self._view = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self, op: Any) -> Tensor:
        storage = self._storage()
        if storage is None or _moves(storage) != self._moves:
            what = f"a {self._dtype} tensor of shape {list(self._view[1])}"
            raise RuntimeError(f"a CUDA graph replays {op} on {what}, whose memory was freed after the capture")
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._view)


class CUDAGraph:
    def __init__(self) -> None:
        self.is_broken, self._pool_bytes, self._state, self._session = False, 0, state, state.session
        self._steps: list[tuple[Any, Any, list[Tensor | None]]] | None = None

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        state.capture, self._steps, self._pool_bytes = self, [], -state.allocated

    def capture_end(self) -> None:
        state.capture, self._pool_bytes = None, self._pool_bytes + state.allocated
        state.graphs.append(len(self._steps or ()))
        if self.is_broken:
            self._steps = None
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    def __del__(self) -> None:
        if self._session is self._state.session:
            self._state.stale += self._pool_bytes

    def record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Note the call, and return outputs of the right shapes that hold NaN or 0 until a replay."""
        originals: dict[int, Tensor] = {}

        def shape_of(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return torch.device("meta") if isinstance(value, torch.device) else value
            shape = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
            originals[id(shape)] = value
            return shape

        def output_for(shape: Tensor) -> Tensor:
            if id(shape) in originals:
                return originals[id(shape)]
            blank = torch.empty_strided(shape.shape, shape.stride(), dtype=shape.dtype)
            return blank.fill_(torch.nan if blank.is_floating_point() else 0)

        def frozen(tensor: Tensor) -> Any:
            is_number = device_of(tensor) == HOST and not in_pinned_memory(tensor)
            return tensor.clone() if is_number else _Address(tensor)

        shape_args, shape_kwargs = tree_map(shape_of, (args, kwargs))
        shapes = op(*shape_args, **shape_kwargs)
        result = tree_map_only(Tensor, output_for, shapes)
        pairs = zip(tensors_in(shapes), tensors_in(result))
        made = [None if id(shape) in originals else tensor.detach() for shape, tensor in pairs]  # the graph's pool
        assert self._steps is not None
        self._steps.append((op, tree_map_only(Tensor, frozen, (args, kwargs)), made))
        return result

    def replay(self) -> None:
        if self._steps is None or state.capture:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        state.replays += 1
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
            for op, inputs, made in self._steps:
                args, kwargs = tree_map_only(_Address, functools.partial(_Address.tensor, op=op), inputs)
                for output, value in zip(made, tensors_in(launch(op, args, kwargs))):
                    if output is not None:
                        output.data.copy_(value)

    def pool(self) -> tuple[int, int]:
        return 0, id(self)
