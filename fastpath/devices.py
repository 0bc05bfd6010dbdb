"""What makes a decode step quick: a recorded graph on CUDA, and other matrix products on a CPU."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_FEW_ROWS = 64


class CpuProducts(TorchFunctionMode):
    """On a CPU the default linear layer is slow for a decode step's few rows. These ways measured faster on AMD's."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_ours = func is F.linear and args[0].dtype == torch.float32 and args[0].numel()
        return (_cpu_linear if is_ours else func)(*args, **kwargs or {})


def _cpu_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        return F.linear(inputs.to_mkldnn(), weight, bias).to_dense()
    rows, parts = inputs.reshape(-1, inputs.shape[-1]), math.gcd(len(weight), torch.get_num_threads())
    if parts == 1 or len(rows) > _FEW_ROWS:
        return F.linear(inputs, weight, bias)
    shares = torch.bmm(rows.expand(parts, -1, -1), weight.unflatten(0, (parts, -1)).mT)  # a share for each core
    outputs = shares.transpose(0, 1).reshape(*inputs.shape[:-1], -1)
    return outputs if bias is None else outputs + bias


@functools.cache
def _side_stream() -> Any:
    return torch.cuda.Stream()  # just one, since cuBLAS keeps a workspace for each


def run_and_record(step: Callable[[], None], earlier: Any) -> Any:
    """Take the step, which compiles and allocates what a recording may not. Then record it, which runs nothing."""
    graph, stream, mode = torch.cuda.CUDAGraph(), _side_stream(), torch.cuda.get_sync_debug_mode()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), warnings.catch_warnings(action="ignore"):
        step()
        # A host read, as in some mixtures of experts, then raises before it can leave CUDA in a broken capture.
        torch.cuda.set_sync_debug_mode("error")
        try:
            # torch.cuda.graph() would also empty the allocator's cache. NCCL's threads may go on polling.
            graph.capture_begin(pool=earlier and earlier.pool(), capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    torch.cuda.current_stream().wait_stream(stream)
    return graph
