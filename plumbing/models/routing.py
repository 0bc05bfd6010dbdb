"""The balancing loss of a mixture of experts (Fedus et al. 2021, arXiv 2101.03961), over a global batch:

    coefficient * experts * sum over the experts of  its share of the tokens * its mean probability

Both are pooled over the layers, as in transformers. The shares have no gradient, and get a pass of their own. So the
loss is a sum over tokens, and does not depend on the micro-batches or the ranks.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import common
from fastpath.attention import trunk_of


def _without_padding(logits: Sequence[Tensor], batch: common.Batch) -> Tensor:
    """[layers * tokens, experts] The routers' probabilities."""
    sizes = np.array([sum(lengths) for lengths in batch.lengths]) * bool(batch.share)
    is_token = np.arange(batch.input_ids.shape[1]) < (sizes.sum(keepdims=True) if batch.packed else sizes)[:, None]
    places = common.to_device(np.flatnonzero(is_token), batch.input_ids.device)
    return torch.cat([each.flatten(0, -2)[places] for each in logits]).float().softmax(1)


@contextlib.contextmanager
def balancing(policy: Any, examples: Sequence[common.Example], is_on: bool) -> Iterator[Callable[[common.Batch], Any]]:
    """Yields the loss's part for the batch that the policy has just run. It is 0 if the family has no such loss."""
    config, trunk, last = policy.lm.config.get_text_config(), trunk_of(policy.lm), dict[str, Any]()
    is_on = is_on and hasattr(inspect.getmodule(type(policy.lm)), "load_balancing_loss_func")
    coefficient = getattr(config, "router_aux_loss_coef", 0) if is_on else 0
    if not (coefficient and any("expert" in name for name, _ in trunk.named_parameters())):
        yield lambda batch: 0
        return
    torch._dynamo.config.skip_nnmodule_hook_guards = False  # transformers adds hooks to blocks that are compiled

    def ask(_: Any, inputs: Any, options: dict[str, Any]) -> Any:
        return inputs, options | {"output_router_logits": True}

    with (
        trunk.register_forward_pre_hook(ask, with_kwargs=True),
        trunk.register_forward_hook(lambda *x: last.update(x[2])),
    ):
        counts: Any = 0  # [experts]
        with torch.no_grad():
            for batch in common.micro_batches([policy], examples):
                policy(batch)
                probs = _without_padding(last["router_logits"], batch)
                counts += torch.zeros_like(probs).scatter(1, probs.topk(config.num_experts_per_tok).indices, 1).sum(0)
        dist.all_reduce(counts)
        rows = len(last["router_logits"]) * sum(each.num_tokens for each in examples)
        weights = coefficient * len(counts) * counts / rows / rows
        yield lambda batch: _without_padding(last.pop("router_logits"), batch).sum(0) @ weights
