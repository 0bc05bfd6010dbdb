"""Find which short cuts are exact for a model, by trying each against the model's own forward."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import common
from plumbing import sampling
from plumbing.console import UserError

_CPU = torch.device("cpu")
_WINDOWS_IN_THE_MASK = ("sliding_window", "attention_chunk_size")


def blocks(model: nn.Module) -> nn.ModuleList:
    """A transformer's layers: its largest list of modules."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return max(lists, key=lambda modules: sum(p.numel() for p in modules.parameters()), default=nn.ModuleList())


@contextlib.contextmanager
def _in_fp32(model: nn.Module) -> Iterator[None]:
    """Compute in fp32, where a small difference means something, widening one block's weights at a time."""
    stored = {parameter: parameter.data for parameter in model.parameters()}

    def cast(parameters: Iterable[nn.Parameter], widen: bool) -> None:
        for parameter in parameters:
            parameter.data = stored[parameter].float() if widen else stored[parameter]

    with contextlib.ExitStack() as undo, torch.no_grad():
        undo.callback(cast, stored, False)
        cast(set(stored) - set(blocks(model).parameters()), True)
        for block in blocks(model):
            undo.enter_context(block.register_forward_pre_hook(lambda module, _: cast(module.parameters(), True)))
            undo.enter_context(block.register_forward_hook(lambda module, *_: cast(module.parameters(), False)))
        yield


def _close(ours: Tensor, own: Tensor, tolerance: float = 1e-4) -> bool:
    return ours.shape == own.shape and bool((ours - own).norm() <= tolerance * own.norm())


def _passes(check: Callable[..., bool], *args: Any) -> bool:
    try:
        return check(*args)
    except Exception:  # a family that cannot take our masks or cache fails in a way of its own
        return False


def _trunk(lm: Any, *parts: np.ndarray, **kwargs: Any) -> Tensor:
    return lm.base_model(input_ids=torch.from_numpy(np.concatenate(parts))[None], use_cache=False, **kwargs)[0][0]


def _window(config: Any, max_length: int) -> str | None:
    """A probe is too short to meet an attention window, so read the config."""
    for name, size in config.get_text_config().to_dict().items():
        if name in _WINDOWS_IN_THE_MASK and size and size < max_length:
            return f"its {name} of {size} is below --max-length {max_length}"
        if name not in (*_WINDOWS_IN_THE_MASK, "max_window_layers") and "window" in name and type(size) is int and size:
            return f"it has a {name}"
    return None


def _packs(lm: Any, ids: np.ndarray) -> bool:
    examples = [common.Example(ids[:3], (ids[3:7], ids[7:10])), common.Example(ids[10:12], (ids[12:14],))]
    batch = common.pack(examples, range(3), 4, True, _CPU)
    ours = common.hidden_states(lm, batch)
    own = torch.stack([_trunk(lm, e.prompt, c)[-1] for e in examples for c in e.continuations])
    # With small weights positions hardly show, so also see that they are read at all.
    moved = _trunk(lm, ids[:4], position_ids=torch.tensor([[0, 2, 5, 9]]), attention_mask=torch.ones(1, 4))
    return _close(ours[batch.ends], own) and not _close(moved, _trunk(lm, ids[:4]), 1e-7)


def _head_is_direct(policy: common.Policy, ids: np.ndarray) -> bool:
    """Scale up what goes into the head, since a soft cap leaves small logits as they are."""
    head = policy.lm.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, inputs: (inputs[0] * 64,)):
        own = policy.lm(input_ids=torch.from_numpy(ids[None, :4]), use_cache=False).logits[0]
    return type(head) is nn.Linear and _close(policy.logits(_trunk(policy.lm, ids[:4]) * 64), own)


def _samples(policy: common.Policy, ids: np.ndarray) -> bool:
    """Does the sampler, as the policy's switches stand, report the log-probs of the model's own forward?"""
    prompts = [ids[:7], ids[7:9]]
    tokens, logprobs, _ = sampling.sample(policy, prompts, torch.full((2, 3), 0.5), 1.0, [], 1.0, 64)
    whole = torch.cat([torch.from_numpy(prompts[1]), tokens[1]])  # the padded one
    own = policy.lm(input_ids=whole[None], use_cache=False).logits[0, 1:-1].log_softmax(1)
    return _close(logprobs[1], own.gather(1, tokens[1, :, None])[:, 0], 2e-5)


def choose_paths(model: common.Policy | common.Scorer, max_length: int, name: str) -> str:
    """Set the model's switches, and describe them. It runs on the host, before sharding, with no collective."""
    lm = model.lm
    ids = np.random.default_rng(0).integers(len(lm.get_input_embeddings().weight), size=14)
    with _in_fp32(model):
        if not _close(_trunk(lm, ids[:5])[:2], _trunk(lm, ids[:2]), 1e-3):
            raise UserError(f"{name} ({lm.config.model_type}) lets a token see later ones: give a causal LM")
        reason = _window(lm.config, max_length)
        if not reason and not _passes(_packs, lm, ids):
            reason = "packing changes its results"
        if isinstance(model, common.Policy):
            model.direct_head = _passes(_head_is_direct, model, ids)
            reason = reason if model.direct_head else "its logits need its own forward, and are made whole"
            model.own_cache = not reason
            if not (model.own_cache and _passes(_samples, model, ids)):
                model.own_cache, model.left_padding = False, True
                model.left_padding = _passes(_samples, model, ids)
    model.packed = not reason
    return f"plain path, one sequence a row, because {reason}" if reason else "fast path, packed with shared prompts"
