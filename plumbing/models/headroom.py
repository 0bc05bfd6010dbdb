"""The device's memory: try the worst case once, at start-up, and use what is spare."""

import gc
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

import common
from fastpath.gathering import reset_after_error
from plumbing import launch
from plumbing.console import say, warn
from plumbing.models.memory import MemoryArgs
from plumbing.storage.state import local

_SHARE_OF_SPARE = 0.5  # of what the rehearsal left free. The rest is for fragmentation and the rollout.


@dataclass(frozen=True)
class Headroom:
    """What the rehearsal has found."""

    micro_batch_tokens: int  # that fit
    stay_whole: Sequence[nn.Module] = ()  # the sharded models that there is room to keep gathered through a step


def _learns(model: Any) -> bool:
    return any(parameter.requires_grad for parameter in model.parameters())


def _forward_and_backward(models: Sequence[Any], examples: Sequence[common.Example]) -> None:
    batch = common.pack(examples, all(model.packed for model in models), launch.device())
    torch.stack([output.sum() for model in models for output in model(batch) if output is not None]).sum().backward()


def recover(models: Iterable[Any]) -> None:
    """On one rank, after a pass that broke off: shard the weights again."""
    gc.collect()  # the broken pass's activations
    for model in models:
        if isinstance(model, FSDPModule):
            reset_after_error(model)


def _worst_micro_batch(learners: Sequence[Any], largest: common.Example, batch_size: int, tokens: int) -> None:
    trained = [local(each) for model in learners for each in model.parameters() if each.requires_grad]
    moments = [torch.empty_like(weight) for weight in 2 * trained]  # they stand in for Adam's
    copies = min(tokens // largest.num_tokens, -(-batch_size // dist.get_world_size()))
    for _ in range(2):  # in the second, the gradients of the first are there too
        _forward_and_backward(learners, [largest] * max(copies, 1))
    del moments
    for model in learners:
        model.zero_grad()


def _halved_until_it_fits(learners: Sequence[Any], largest: common.Example, batch_size: int, tokens: int) -> int:
    while True:
        try:
            torch.cuda.reset_peak_memory_stats()
            _worst_micro_batch(learners, largest, batch_size, tokens)
            return tokens
        except torch.OutOfMemoryError:
            if dist.get_world_size() > 1 or tokens < 2 * largest.num_tokens:
                raise
        recover(learners)
        for model in learners:
            model.zero_grad()
        tokens //= 2
        warn(f"out of memory: trying again with --micro-batch-tokens {tokens}, which gives the same result")


def _bytes_to_keep_whole(model: Any, dtype: torch.dtype) -> float:
    """Beyond a rank's shards: the gathered weights, and gradients in fp32."""
    of_others = sum(each.numel() - local(each).numel() for each in model.parameters() if each.requires_grad)
    return sum(each.numel() for each in model.parameters()) * dtype.itemsize + 4 * of_others


def rehearse(
    models: Sequence[Any], largest: common.Example, batch_size: int, dtype: torch.dtype, args: MemoryArgs
) -> Headroom:
    """On a GPU, run the largest micro-batch that training can meet, so that one which does not fit shows now.

    One rank alone then halves it. What it leaves free decides which models stay whole. Every rank must call this.
    """
    if launch.device().type != "cuda":
        return Headroom(args.micro_batch_tokens)
    tokens = _halved_until_it_fits(list(filter(_learns, models)), largest, batch_size, args.micro_batch_tokens)
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.empty_cache()  # NCCL and cuBLAS allocate outside torch's cache, which the rehearsal has filled
    sharded = [model for model in models if isinstance(model, FSDPModule)]
    if not sharded or args.cpu_offload:
        return Headroom(tokens)
    spare = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - peak
    room, whole = _SHARE_OF_SPARE * min(launch.gather(spare)), list[Any]()
    for model in sorted(sharded, key=_learns, reverse=True):
        if (needed := _bytes_to_keep_whole(model, dtype)) <= room:
            whole, room = [*whole, model], room - needed
    say(
        f"there is memory to keep {len(whole)} of {len(sharded)} sharded models gathered through a step's micro-batches"
    )
    return Headroom(tokens, whole)
