"""The device's memory: try the worst case at start-up, use what is spare, and try again when it runs out."""

import functools
import gc
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.optim.optimizer import register_optimizer_step_pre_hook

import common
from plumbing import launch
from plumbing.console import say, warn
from plumbing.models import memory
from plumbing.storage.state import local

_Inputs = ParamSpec("_Inputs")
_Result = TypeVar("_Result")
_SHARE_OF_SPARE = 0.5  # of what the rehearsal left free. The rest is for fragmentation and the rollout.
_roomy: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # the models that `gathered_once` keeps whole
_updates_begun = 0


def _count_update(*_: Any) -> None:
    global _updates_begun
    _updates_begun += 1


register_optimizer_step_pre_hook(_count_update)


def updates_begun() -> int:
    """By any optimizer. While this stands still, no weight changes."""
    return _updates_begun


def _learns(model: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in model.parameters())


def _forward_and_backward(models: Sequence[Any], examples: Sequence[common.Example]) -> None:
    sizes = [len(continuation) for example in examples for continuation in example.continuations]
    packed = all(model.packed for model in models)
    batch = common.pack(examples, range(len(sizes)), max(sizes, default=1), packed, launch.device())
    torch.stack([output.sum() for model in models for output in model(batch) if output is not None]).sum().backward()


def _reshard(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def recover() -> None:
    """On one rank, after a pass that broke off: shard the weights again."""
    gc.collect()  # the broken pass's activations
    _roomy.clear()
    for model in [model for model in memory.placed if isinstance(model, FSDPModule)]:
        model.reset_iter_state()
        _reshard(model)


def _drop_gradients() -> None:
    for model in filter(_learns, list(memory.placed)):
        model.zero_grad()
        if isinstance(model, FSDPModule):  # FSDP holds some of its own, and hands them over only in a backward pass
            with torch.enable_grad():
                _forward_and_backward([model], [])
            model.zero_grad()


def _limits() -> memory.MemoryArgs:
    return list(memory.placed.values())[-1]


def lowered(micro_batch_tokens: int) -> int:
    """For code that was handed the flag's value before `retried` halved it."""
    return min(micro_batch_tokens, _limits().micro_batch_tokens) if memory.placed else micro_batch_tokens


def retried(function: Callable[_Inputs, _Result]) -> Callable[_Inputs, _Result]:
    """On one rank: if it runs out of memory, halve --micro-batch-tokens, and call it again.

    Unless it is called under `no_grad`, all gradients are dropped first, so it must start with none. It must change
    nothing that a second call would change again. Once it has begun an optimizer's step, it is not called again.
    """

    @functools.wraps(function)
    def attempts(*args: _Inputs.args, **kwargs: _Inputs.kwargs) -> _Result:
        updates, has_failed = updates_begun(), False
        while True:
            try:
                if has_failed and torch.is_grad_enabled():
                    _drop_gradients()
                return function(*args, **kwargs)
            except torch.OutOfMemoryError:
                is_alone = dist.get_world_size() == 1 and memory.placed
                if not is_alone or updates_begun() != updates or _limits().micro_batch_tokens == 1:
                    raise
            recover()
            has_failed, half = True, _limits().micro_batch_tokens // 2
            for limits in memory.placed.values():  # the one flag that changes while a run lasts
                object.__setattr__(limits, "micro_batch_tokens", half)
            warn(f"out of memory: trying again with --micro-batch-tokens {half}, which gives the same result")

    return attempts


@retried
def _worst_micro_batch(models: Sequence[nn.Module], largest: common.Example, batch_size: int) -> None:
    trained = [local(each) for model in models for each in model.parameters() if each.requires_grad]
    moments = [torch.empty_like(weight) for weight in 2 * trained]  # they stand in for Adam's
    copies = min(_limits().micro_batch_tokens // largest.num_tokens, -(-batch_size // dist.get_world_size()))
    for _ in range(2):  # in the second, the gradients of the first are there too
        _forward_and_backward(models, [largest] * max(copies, 1))
    del moments
    for model in models:
        model.zero_grad()


def _bytes_to_keep_whole(model: nn.Module, dtype: torch.dtype) -> float:
    """Beyond a rank's shards: the gathered weights, and gradients in fp32."""
    of_others = 1 - 1 / dist.get_world_size()
    return sum(each.numel() * (dtype.itemsize + 4 * of_others * each.requires_grad) for each in model.parameters())


def rehearse(learners: Iterable[nn.Module], largest: common.Example, batch_size: int, dtype: torch.dtype) -> None:
    """On a GPU, run the largest micro-batch that training can meet, so that one which does not fit shows now.

    What it leaves free decides whether `gathered_once` keeps the models whole. Every rank must call this.
    """
    if launch.device().type != "cuda":
        return
    torch.cuda.reset_peak_memory_stats()
    _worst_micro_batch(list(learners), largest, batch_size)
    sharded = [model for model in memory.placed if isinstance(model, FSDPModule)]
    if not sharded or _limits().cpu_offload:
        return
    spare = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.max_memory_allocated()
    room = _SHARE_OF_SPARE * min(launch.gather(spare))
    for model in sorted(sharded, key=_learns, reverse=True):
        if (needed := _bytes_to_keep_whole(model, dtype)) <= room:
            _roomy.add(model)
            room -= needed
    whole = sum(model in _roomy for model in sharded)
    say(f"there is memory to keep {whole} of {len(sharded)} sharded models gathered through a step's micro-batches")


def _keep_whole(model: Any, keeps: bool) -> None:
    model.set_reshard_after_forward(not keeps)
    model.set_reshard_after_backward(not keeps)
    model.set_requires_gradient_sync(not keeps)


def gathered_once(batches: Iterable[common.Batch], *models: nn.Module | None) -> Iterator[common.Batch]:
    """The same batches. Where memory allows, FSDP gathers the weights at the first and reduces gradients at the last.

    Otherwise it gathers twice and reduces once for each. A loop with a backward pass must make one for every batch.
    """
    whole: list[Any] = [model for model in dict.fromkeys(models) if model in _roomy]
    if not whole:
        yield from batches
        return
    try:
        for model in whole:
            _keep_whole(model, True)
        remaining = iter(batches)
        batch = next(remaining, None)
        while batch is not None:
            following = next(remaining, None)
            for model in whole if following is None else ():
                model.set_requires_gradient_sync(True)
                model.set_reshard_after_backward(True)
            yield batch
            batch = following
    finally:
        for model in whole:
            _keep_whole(model, False)
            _reshard(model)
