"""Recording a decode step as a CUDA graph."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator

import torch


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()  # just one, since cuBLAS keeps a workspace for each


@contextlib.contextmanager
def _host_reads_raise() -> Iterator[None]:
    """Make any wait for the device raise. This setting is the whole process's, so it also hits other threads."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def run_and_record(
    step: Callable[[], None], earlier: torch.cuda.CUDAGraph | None, is_trial: bool
) -> torch.cuda.CUDAGraph:
    """Take the step, which compiles and allocates what a recording may not. Then record it, which runs nothing.

    The new graph shares the memory of an `earlier` one. In the start-up check's trial, a step that reads the device
    raises before it can leave CUDA in a broken capture. Some mixtures of experts make such reads.
    """
    graph = torch.cuda.CUDAGraph()
    pool = earlier.pool() if earlier else None
    main_stream = torch.cuda.current_stream()
    _side_stream().wait_stream(main_stream)
    with torch.cuda.stream(_side_stream()), warnings.catch_warnings(action="ignore"):
        step()
        main_stream.wait_stream(_side_stream())
        # torch.cuda.graph() would also empty the allocator's cache. NCCL's threads may go on polling.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            # Only the step is watched, because capture_begin itself waits for the device in torch 2.13.
            with _host_reads_raise() if is_trial else contextlib.nullcontext():
                step()
        finally:
            graph.capture_end()
    return graph
