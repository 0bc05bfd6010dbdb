"""Keep a sharded model's weights gathered through a step's micro-batches, where there is memory for that."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from torch.distributed.fsdp import FSDPModule

_Batch = TypeVar("_Batch")


def reshard(model: Any) -> None:
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def reset_after_error(model: FSDPModule) -> None:
    """Let the root of a sharded model run again after a pass that broke off. That pass's gradients are worthless."""
    if hasattr(model, "reset_iter_state"):
        model.reset_iter_state()
    else:  # torch 2.11 has only the steps with which it ends a backward pass and a forward pass
        state = model._get_fsdp_state()
        state._root_post_backward_final_callback()
        state._state_ctx.iter_forward_root = None
    reshard(model)


def _keep_whole(model: Any, keeps: bool) -> None:
    model.set_reshard_after_forward(not keeps)
    model.set_reshard_after_backward(not keeps)
    model.set_requires_gradient_sync(not keeps)


def gathered_once(batches: Iterable[_Batch], models: Sequence[Any]) -> Iterator[_Batch]:
    """The same batches. FSDP gathers a model that `stays_whole` at the first, and reduces its gradients at the last.

    Otherwise it gathers twice and reduces once for each. The machines of a replicated one sum only at the last.
    """
    whole = [root for root in dict.fromkeys(model.root for model in models) if root.stays_whole]
    replicated = [model.root for model in models if model.root.is_replicated]
    if not (whole or replicated):
        yield from batches
        return
    try:
        for model in whole:
            _keep_whole(model, True)
        remaining = iter(batches)
        batch = next(remaining, None)
        while batch is not None:
            following = next(remaining, None)
            for model in replicated:
                model.set_requires_all_reduce(following is None)
            for model in whole if following is None else ():
                model.set_requires_gradient_sync(True)
                model.set_reshard_after_backward(True)
            yield batch
            batch = following
    finally:
        for model in replicated:
            model.set_requires_all_reduce(True)
        for model in whole:
            _keep_whole(model, False)
            reshard(model)
