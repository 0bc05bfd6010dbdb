"""The device's memory: try the worst case once, at start-up, and use what is spare."""

import gc
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

import common
from fastpath.gathering import reshard
from plumbing import launch
from plumbing.console import say, warn
from plumbing.storage.state import local

_SHARE_OF_SPARE = 0.5  # of what the rehearsal left free. The rest is for fragmentation and the rollout.


def _learns(model: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in model.parameters())


def _forward_and_backward(models: Sequence[Any], examples: Sequence[common.Example]) -> None:
    batch = common.pack(examples, all(model.packed for model in models), launch.device())
    torch.stack([output.sum() for model in models for output in model(batch) if output is not None]).sum().backward()


def recover(models: Sequence[Any]) -> None:
    """On one rank, after a pass that broke off: shard the weights again."""
    gc.collect()  # the broken pass's activations
    for model in models:
        if isinstance(model, FSDPModule):
            model.reset_iter_state()
            reshard(model)


def _worst_micro_batch(learners: Sequence[Any], largest: common.Example, batch_size: int) -> None:
    trained = [local(each) for model in learners for each in model.parameters() if each.requires_grad]
    moments = [torch.empty_like(weight) for weight in 2 * trained]  # they stand in for Adam's
    copies = min(learners[0].micro_batch_tokens // largest.num_tokens, -(-batch_size // dist.get_world_size()))
    for _ in range(2):  # in the second, the gradients of the first are there too
        _forward_and_backward(learners, [largest] * max(copies, 1))
    del moments
    for model in learners:
        model.zero_grad()


def _halve_until_it_fits(models: Sequence[Any], largest: common.Example, batch_size: int) -> None:
    learners = list(filter(_learns, models))
    while True:
        try:
            torch.cuda.reset_peak_memory_stats()
            return _worst_micro_batch(learners, largest, batch_size)
        except torch.OutOfMemoryError:
            if dist.get_world_size() > 1 or learners[0].micro_batch_tokens < 2 * largest.num_tokens:
                raise
        recover(learners)
        for model in learners:
            model.zero_grad()
        half = learners[0].micro_batch_tokens // 2
        for model in models:
            model.micro_batch_tokens = half
        warn(f"out of memory: trying again with --micro-batch-tokens {half}, which gives the same result")


def _bytes_to_keep_whole(model: nn.Module, dtype: torch.dtype) -> float:
    """Beyond a rank's shards: the gathered weights, and gradients in fp32."""
    of_others = sum(each.numel() - local(each).numel() for each in model.parameters() if each.requires_grad)
    return sum(each.numel() for each in model.parameters()) * dtype.itemsize + 4 * of_others


def rehearse(
    models: Sequence[Any], largest: common.Example, batch_size: int, dtype: torch.dtype, offloads: bool
) -> None:
    """On a GPU, run the largest micro-batch that training can meet, so that one which does not fit shows now.

    One rank alone then halves it. What it leaves free decides which models stay whole. Every rank must call this.
    """
    if launch.device().type != "cuda":
        return
    _halve_until_it_fits(models, largest, batch_size)
    sharded: list[Any] = [model for model in models if isinstance(model, FSDPModule)]
    if not sharded or offloads:
        return
    spare = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.max_memory_allocated()
    room = _SHARE_OF_SPARE * min(launch.gather(spare))
    for model in sorted(sharded, key=_learns, reverse=True):
        if (needed := _bytes_to_keep_whole(model, dtype)) <= room:
            model.stays_whole, room = True, room - needed
    whole = sum(model.stays_whole for model in sharded)
    say(f"there is memory to keep {whole} of {len(sharded)} sharded models gathered through a step's micro-batches")
