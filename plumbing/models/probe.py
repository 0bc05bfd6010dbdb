"""The start-up check: choose a model's fast paths, by trying each on the run's device at the run's precision.

It chooses on the weights as they are loaded. It confirms the choice on the model as it will run, after LoRA,
quantising, compiling and sharding.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

import common
from fastpath import attention, decoding
from fastpath.paths import Paths, WithPaths
from fastpath.positions import steady_positions
from plumbing import launch
from plumbing.console import UserError, warn
from plumbing.models import adapters, quantize, sampling, trials

_ATTENTION = {
    "varlen": "attention by segments (varlen_attn)",
    "sdpa": "attention by segments (SDPA)",
    "eager": "attention by segments (the family's own function)",
    "mask": "attention packed under a dense mask",
    "rows": "attention on one padded sequence a row",
}
_HEAD = {"chunks": "head in chunks at the targets", "whole": "head with whole logits"}
_SAMPLER = {
    "ragged": "sampler with a ragged KV cache",
    "even": "sampler with an even KV cache",
    "padded": "sampler on `generate`",
    "single": "sampler on `generate`, one prompt at a time",
}
_SHORT_WINDOW = 4


@contextlib.contextmanager
def _on_device(model: nn.Module, dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Lend the model frozen copies of its weights, as it will compute with them.

    Once they fill half of a GPU's free memory, later blocks share an earlier one's. Every layer still runs.
    """
    room = torch.cuda.mem_get_info(device)[0] / 2 if device.type == "cuda" else float("inf")
    alike: dict[tuple[str, torch.Size], Tensor] = {}
    with contextlib.ExitStack() as undo:
        for name, parameter in model.named_parameters():
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
            undo.callback(setattr, parameter, "data", parameter.data)
            kind = (re.sub(r"\d+", "", name, count=1), parameter.shape)
            if room > 0 or kind not in alike:
                alike[kind] = parameter.data.to(device, dtype)
                room -= alike[kind].nbytes
            parameter.requires_grad_(False).data = alike[kind]
        for owner in model.modules():
            for name, buffer in owner.named_buffers(recurse=False):
                undo.callback(setattr, owner, name, buffer)
                setattr(owner, name, buffer.to(device))
        yield


@contextlib.contextmanager
def _short_window(config: Any, max_length: int) -> Iterator[bool]:
    """If the run can reach the sliding window, shorten it so that a trial does. Yields whether it can."""
    window = getattr(config, "sliding_window", None)
    with contextlib.ExitStack() as undo:
        if reached := bool(window and window < max_length):
            undo.callback(setattr, config, "sliding_window", window)
            config.sliding_window = _SHORT_WINDOW
        yield reached


def _changes_frequencies(config: Any, max_length: int) -> bool:
    return (steady_positions(config) or max_length) < max_length


def _unknown_window(config: Any, max_length: int) -> str | None:
    """Any other limit on attention is too long for a trial to meet, so read the config."""
    if _changes_frequencies(config, max_length):
        return f"its rotary frequencies change past {steady_positions(config)} tokens, below --max-length {max_length}"
    for name, size in config.to_dict().items():
        if name == "attention_chunk_size" and size and size < max_length:
            return f"its {name} of {size} is below --max-length {max_length}"
        is_layer_count = name == "max_window_layers" or name.endswith("_pattern")
        is_limit = "window" in name and name != "sliding_window" and not is_layer_count
        if is_limit and type(size) is int and size:
            return f"its config limits attention by {name}"
    return None


def _fault(model: WithPaths, paths: Paths, trial: Callable[[Any], None]) -> Exception | None:
    """Switch to `paths`, or return why not."""
    before = model.paths
    try:
        model.take(paths)
        trial(model)
    except Exception as error:  # a family or a kernel that cannot take our layout fails in a way of its own
        model.take(before)
        if isinstance(error, torch.OutOfMemoryError):
            raise
        return error
    return None


def _no(path: str, error: Exception) -> str:
    is_ours = isinstance(error, trials.Mismatch | NotImplementedError)
    reason = str(error).strip().partition("\n")[0][:200]
    return f"no {path}, because {reason if is_ours else f'it raised {type(error).__name__}: {reason}'}"


def _varlen_obstacle(lm: Any) -> str | None:
    if attention.own_kernel(lm) != "sdpa":
        return "the family's attention has more than the fused kernels compute, such as a soft cap or sinks"
    return "it needs bf16" if lm.get_input_embeddings().weight.dtype == torch.float32 else None


def _has_varlen(device: torch.device) -> bool:
    return device.type == "cuda"


def _choose_attention(model: WithPaths, own: trials.Own, windowed: bool, device: torch.device) -> Iterator[str]:
    """Take the fastest that is right, and yield a warning for each that is not."""
    candidates: list[Any] = ["eager" if attention.own_kernel(model.lm) == "eager" else "sdpa"]
    if getattr(model.lm.config.get_text_config(), "index_topk", None):  # too many keys for a trial to show it
        candidates = []
        yield "no attention by segments, because its indexer picks each query's keys"
    elif _has_varlen(device) and (obstacle := _varlen_obstacle(model.lm)):
        yield f"no {_ATTENTION['varlen']}, because {obstacle}"
    elif _has_varlen(device):
        candidates.insert(0, "varlen")
    error = None
    for candidate in candidates:
        if not (error := _fault(model, replace(model.paths, attention=candidate), own.check_attention)):
            return
        yield _no(_ATTENTION[candidate], error)
    # A dense mask is for families that segments cannot reach. It has no window, and stops no leak between examples.
    if windowed or isinstance(error, trials.Mismatch):
        return
    if error := _fault(model, replace(model.paths, attention="mask"), own.check_attention):
        yield _no(_ATTENTION["mask"], error)


def _choose_sampler(policy: common.Policy, device: torch.device, trial: Callable[[Any], None]) -> Iterator[str]:
    policy.take(replace(policy.paths, sampler="single", graph=False))
    candidates: list[Any] = ["padded"]
    if policy.paths.attention in attention.KERNELS:
        candidates = ["ragged"] * (policy.paths.attention == "varlen") + ["even", "padded"]
    else:
        yield "no sampler with our KV cache, because that needs attention by segments"
    for candidate in candidates:
        if not (error := _fault(policy, replace(policy.paths, sampler=candidate), trial)):
            break
        yield _no(_SAMPLER[candidate], error)
    if not policy.own_cache:
        return
    policy.take(replace(policy.paths, cache_width=decoding.cache_width(policy.lm, device)))
    with_graph = replace(policy.paths, graph=True)
    if decoding.has_graphs(device) and (error := _fault(policy, with_graph, trial)):
        yield _no("CUDA graph for the decode step", error)


def _refuse_unless_causal(own: trials.Own, name: str, lm: Any) -> None:
    try:
        if own.sees_later_tokens():
            raise UserError(f"{name} lets a token see later ones: give a causal LM")
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and lm.get_input_embeddings().weight.dtype != torch.float32:
            raise UserError(f"{name} cannot compute in bf16: add --precision fp32 ({error})") from None
        raise


def _choose(model: WithPaths, max_length: int, name: str, device: torch.device) -> Iterator[str]:
    config = model.lm.config.get_text_config()
    with _short_window(config, max_length) as windowed:
        own = trials.Own(model.lm)
        _refuse_unless_causal(own, f"{name} ({model.lm.config.model_type})", model.lm)
        is_policy = isinstance(model, common.Policy)
        if is_policy and (error := _fault(model, Paths(head="chunks"), trials.check_head)):
            yield _no(f"{_HEAD['chunks']}, and so no packing", error)
        elif reason := _unknown_window(config, max_length):
            yield f"no packing, because {reason}"
        else:
            yield from _choose_attention(model, own, windowed, device)
        if isinstance(model, common.Policy) and not _changes_frequencies(config, max_length):
            yield from _choose_sampler(model, device, trials.check_sampler)


def choose_paths(model: WithPaths, max_length: int, name: str, dtype: torch.dtype | None = None) -> str:
    """Set `model.paths`, warn of each fast path that is left off, and return a line that names those in use.

    It runs before sharding, with no collective, and leaves the weights as it found them. `dtype` is the precision
    of computation; by default, that of the weights.
    """
    device = launch.device()
    model.take(Paths())
    with _on_device(model, dtype or model.lm.get_input_embeddings().weight.dtype, device), torch.no_grad():
        for slower in _choose(model, max_length, name, device):
            warn(f"{name} takes a slower path: {slower}")
    paths, is_policy = model.paths, isinstance(model, common.Policy)
    model.unconfirmed = {"trunk": name, "sampler": name}
    parts = [_ATTENTION[paths.attention], "a score head, no sampler"]
    if is_policy:
        parts[1:] = [_HEAD[paths.head], _SAMPLER[paths.sampler] + " in a CUDA graph" * paths.graph]
    is_fast = paths.attention in attention.KERNELS and (model.own_cache or not is_policy)
    return f"{'fast' if is_fast else 'plain'} path for {name}: {', '.join(parts)}"


def agree(model: nn.Module) -> None:
    """Ranks that packed differently would deal a batch differently, and wait for each other for ever.

    Those that sampled differently would round differently, and wait for the slowest. So all take its paths.
    """
    if not isinstance(model, WithPaths) or len(set(chosen := launch.gather(model.paths))) == 1:
        return
    differed = f"the start-up check differed among the {dist.get_world_size()} ranks"
    if len({(paths.attention, paths.head) for paths in chosen}) > 1:
        warn(f"{differed}, so all take the plain path")
        return model.take(Paths())
    model.take(max(chosen, key=lambda paths: (list(_SAMPLER).index(paths.sampler), not paths.graph)))
    warn(f"{differed}, so each takes a slower path: a {_SAMPLER[model.paths.sampler]}")


def _is_as_loaded(model: nn.Module, compile: bool) -> bool:
    return not (compile or isinstance(model, FSDPModule) or adapters.layers_with(model) or quantize.is_applied(model))


@torch.no_grad()
def confirm(model: nn.Module, dtype: torch.dtype, compile: bool) -> None:
    """Try the trunk and the head again, on the placed model. Every rank must call this."""
    if not isinstance(model, WithPaths) or not (name := model.unconfirmed.pop("trunk", None)):
        return
    if _is_as_loaded(model, compile):
        return
    register_fsdp_forward_method(model, "inside")
    own = trials.Own(model.lm, model, dtype)
    with adapters.disturbed(model):
        while True:
            try:
                own.check_trunk(model)
                if compile and isinstance(model, common.Policy) and model.direct_head:
                    trials.check_placed_head(model)
                return
            except trials.Mismatch as error:
                if not model.packed:
                    advice = "leave out --compile" if compile else "try --precision fp32"
                    raise UserError(f"as it will run, {name} is wrong even unpacked ({error}): {advice}") from None
                warn(f"{name} takes a slower path as it will run: {_no(_ATTENTION[model.paths.attention], error)}")
            if model.paths.attention == "varlen":
                sampler = "even" if model.own_cache else model.paths.sampler
                model.take(replace(model.paths, attention="sdpa", sampler=sampler))
            else:
                model.take(Paths(head=model.paths.head, sampler="padded" if model.own_cache else model.paths.sampler))


@torch.no_grad()
def confirm_sampler(policy: common.Policy, compile: bool) -> None:
    """Before the first rollout, since only a script that samples can gather the policy. Every rank must call this."""
    if not (name := policy.unconfirmed.pop("sampler", None)) or _is_as_loaded(policy, compile):
        return
    trial = functools.partial(trials.check_sampler, compile=compile)
    with adapters.disturbed(policy), sampling.gathered(policy):
        if policy.paths.sampler != "single" and _fault(policy, policy.paths, trial):
            for slower in _choose_sampler(policy, launch.device(), trial):
                warn(f"{name} takes a slower path as it will run: {slower}")
    agree(policy)
