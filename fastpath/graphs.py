"""Recording a step as a CUDA graph."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch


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
