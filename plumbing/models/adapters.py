"""LoRA through peft: which layers get adapters, merging them, and a reward's adapter on another model's weights."""

import contextlib
import copy
import functools
import json
import re
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from fastpath.paths import blocks, plain_path
from plumbing.console import UserError, say, warn
from plumbing.models import quantize
from plumbing.storage.state import local

# These families read some layers' weights without calling the layers, so an adapter there would do nothing.
_STATE_SPACE = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
_NOT_PLAIN = ["use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "target_parameters", "lora_bias"]
_NOT_PLAIN += ["alora_invocation_tokens", "layer_replication", "trainable_token_indices"]
_KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # ways to start an adapter. Others change its base.
Factors = dict[str, tuple[Tensor, Tensor]]  # by layer: down, and up with its scale


def import_peft() -> Any:
    try:
        import peft.helpers
    except ImportError:
        raise UserError("LoRA needs peft: pip install peft") from None
    return peft


def layers(lm: nn.Module) -> dict[str, Any]:
    return {plain_path(name): layer for name, layer in lm.named_modules()}


def _targets(lm: Any) -> dict[str, nn.Module]:
    skipped = ("out_proj", "dt_proj") if lm.config.model_type in _STATE_SPACE else ()
    inside = [(name, layer) for block in blocks(lm) for name, layer in block.named_modules()]
    inside = [each for each in inside if "Router" not in type(each[1]).__name__]  # these return more than a product
    return {n: x for n, x in inside if isinstance(x, nn.Linear | transformers.Conv1D) and not n.endswith(skipped)}


def _fused_experts(lm: Any) -> set[str]:
    """Weights that hold a matrix for each expert."""
    return {name for block in blocks(lm) for name, x in block.named_parameters() if x.dim() == 3 and "expert" in name}


def config(lm: Any, rank: int, alpha: float | None, experts: bool) -> Any:
    own, linear = blocks(lm), _targets(lm)
    path = next(name for name, module in lm.named_modules() if module is own)  # a vision tower has layers too
    return import_peft().LoraConfig(
        r=rank,
        lora_alpha=alpha or 2 * rank,
        target_modules=rf"(.*\.)?{re.escape(path)}\.\d+\.({'|'.join(map(re.escape, sorted(linear)))})",
        target_parameters=sorted(_fused_experts(lm)) if experts else None,
        fan_in_fan_out=any(isinstance(layer, transformers.Conv1D) for layer in linear.values()),
    )


def describe(lm: Any, experts: bool) -> None:
    """Say which layers will have adapters, and which weights that are more than a vector will not."""
    if experts and not _fused_experts(lm):
        raise UserError("--lora-experts does nothing, since this model has no fused experts: leave it out")
    targets = {*_targets(lm), *(_fused_experts(lm) if experts else ())}
    others = {name for block in blocks(lm) for name, weight in block.named_parameters() if weight.dim() > 1}
    others = {name.removesuffix(".weight") for name in others} - targets
    listed = [", ".join(sorted({re.sub(r"\.\d+", ".N", name) for name in names})) for names in (targets, others)]
    say(f"LoRA adapters are on {listed[0]}")
    if others:
        fix = (
            "To train the experts, add --lora-experts"
            if others & _fused_experts(lm)
            else "To train them, leave out --lora-rank"
        )
        warn(f"these get no adapter, and stay as they are: {listed[1]}. {fix}.")


def _is_on_experts(layer: Any) -> bool:
    """peft wraps their module once for each weight."""
    return hasattr(layer, "parameter_name")


def layers_with(model: nn.Module) -> list[Any]:
    """Its linear layers and fused experts that have a plain LoRA adapter."""
    adapted = [layer for layer in model.modules() if hasattr(layer, "lora_A")]
    return [x for x in adapted if isinstance(getattr(x.lora_A, "default", None), nn.Linear) and not x.lora_variant]


def _factors(layer: Any) -> tuple[Tensor, Tensor, float]:
    return layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"]


def _adapted_forward(layer: Any, inputs: Tensor) -> Tensor:
    outputs, (down, up, scale) = layer.base_layer(inputs), _factors(layer)
    if not scale:  # as the reference
        return outputs
    low_rank = F.linear(inputs, down.to(inputs.dtype)).flatten(0, -2)
    return torch.addmm(outputs.flatten(0, -2), low_rank, up.to(inputs.dtype).T, alpha=scale).view_as(outputs)


def compute_as_the_base(lm: Any) -> None:
    """peft casts a layer's input to the adapter's fp32, and runs an adapter whose scale is 0. This does neither."""
    for layer in (layer for layer in layers_with(lm) if not _is_on_experts(layer)):
        if isinstance(layer.lora_dropout["default"], nn.Identity) and layer.lora_B["default"].bias is None:
            layer.forward = types.MethodType(_adapted_forward, layer)


def update_of(layer: Any, whole: Callable[[Tensor], Tensor]) -> Tensor:
    """What its adapter adds to a layer's weight, in fp32. `whole` gathers a factor."""
    down, up, scale = _factors(layer)
    update = scale * whole(up.detach()).float() @ whole(down.detach()).float()
    return update.T if layer.fan_in_fan_out else update


def merged_copy(layer: Any) -> nn.Module:
    """A plain layer that computes what this one does now."""
    if _is_on_experts(layer):
        experts = merged_copy(layer.base_layer) if _is_on_experts(layer.base_layer) else copy.copy(layer.base_layer)
        fused = nn.Parameter(layer.get_param() + layer.get_delta_weight("default"))
        experts._parameters = experts._parameters | {layer.parameter_name: fused}
        return experts
    base, (down, up, scale) = layer.base_layer, _factors(layer)
    weight = base.weight.T if layer.fan_in_fan_out else base.weight
    plain: Any = nn.Linear(1, 1, bias=False, device="meta")
    plain.weight = nn.Parameter(torch.addmm(weight.float(), up.float(), down.float(), alpha=scale).to(weight.dtype))
    plain.bias = None if base.bias is None else nn.Parameter(base.bias.detach())
    return plain


@contextlib.contextmanager
def disturbed(model: nn.Module) -> Iterator[None]:
    """A new adapter adds 0, which would hide any fault in it. Inside, each adds about a tenth of its layer's input."""
    shards = [local(_factors(layer)[1].detach()) for layer in layers_with(model)]
    before, generator = [shard.clone() for shard in shards], torch.Generator().manual_seed(0)
    try:
        for layer, shard in zip(layers_with(model), shards):
            deviation = 0.2 / (_factors(layer)[2] * shard.shape[1] ** 0.5)
            shard.copy_(torch.randn(shard.shape, generator=generator) * deviation)
        yield
    finally:
        for shard, own in zip(shards, before):
            shard.copy_(own)


def merged(wrapped: Any) -> Any:
    """A peft model's plain one. Each layer keeps a note of what was added to it, for --quantize."""
    for layer in wrapped.modules():
        for name, down in getattr(layer, "lora_A", {}).items():
            if isinstance(down, nn.Linear) and not layer.lora_variant and not _is_on_experts(layer):
                quantize.note_merge(
                    layer.base_layer, down.weight.data, layer.lora_B[name].weight.data * layer.scaling[name]
                )
    return wrapped.merge_and_unload()


def is_plain(settings: Mapping[str, Any]) -> bool:
    """Of an adapter's config: does it only add a low-rank product to each of its layers?"""
    is_lora = settings.get("peft_type") == "LORA" and settings.get("init_lora_weights", True) in _KEEPS_THE_BASE
    return is_lora and not any(settings.get(name) for name in _NOT_PLAIN)


def refuse_unless_mergeable(settings: Mapping[str, Any], name: str) -> None:
    start = settings.get("init_lora_weights", True)
    if settings.get("alora_invocation_tokens"):
        raise UserError(
            f"{name} is an aLoRA, which acts only after certain tokens, so it cannot be merged into weights"
        )
    if start not in (*_KEEPS_THE_BASE, "pissa", "olora"):  # peft repeats these two exactly as it loads
        raise UserError(
            f"{name} changed its base as it started ({start}), in a way that loading cannot repeat: "
            "convert it to a plain LoRA with peft, or give the merged model"
        )


def merged_and_checked(wrapped: Any, name: str) -> Any:
    """For an adapter from elsewhere that is more than plain LoRA in the blocks. It must compute what peft computes."""
    lm, ids = wrapped.get_base_model(), torch.arange(8)[None]
    with torch.no_grad():
        before = wrapped.eval()(input_ids=ids).logits
        if (head := lm.get_output_embeddings()) is not None:
            layer = getattr(head, "base_layer", head)  # or what is merged into one would change both
            if layer is not head or hasattr(lm.get_input_embeddings(), "base_layer"):
                layer.weight = nn.Parameter(layer.weight.detach().clone())
        lm = merged(wrapped)
        if not (lm(input_ids=ids).logits - before).norm() <= 1e-3 * before.norm():
            raise UserError(f"{name} computes something else once it is merged into its base: give a whole model")
    if (head := lm.get_output_embeddings()) is not None and head.weight is not lm.get_input_embeddings().weight:
        lm.config.tie_word_embeddings = lm.config.get_text_config().tie_word_embeddings = False
    return lm


def read(folder: Path) -> tuple[Factors, dict[str, Tensor]] | None:
    """A saved adapter's factors and its other tensors. None unless it is plain LoRA."""
    settings = json.loads((folder / "adapter_config.json").read_text())
    if not is_plain(settings):
        return None
    saved = import_peft().load_peft_weights(str(folder), device="cpu")
    saved = {key.removeprefix("base_model.model."): tensor for key, tensor in saved.items()}
    names, scale = [key.removesuffix(".lora_A.weight") for key in saved if ".lora_A." in key], settings["lora_alpha"]
    factors = {
        n: (saved.pop(f"{n}.lora_A.weight"), saved.pop(f"{n}.lora_B.weight") * scale / settings["r"]) for n in names
    }
    return factors, saved


def merge_renamed(lm: Any, folder: Path, saved: Collection[str]) -> bool:
    """An adapter from a multimodal class for its text part alone, or the reverse, which peft would silently pass over.

    Returns False, and does nothing, if the names of the `saved` tensors need no such help.
    """
    names = {key.removeprefix("base_model.model.").partition(".lora_")[0] for key in saved if ".lora_" in key}
    ours = layers(lm)
    if names & dict(lm.named_modules()).keys() or not any(plain_path(name) in ours for name in names):
        return False
    factors, others = read(folder) or ({}, {})
    if not factors or others.keys() - dict(lm.named_parameters()).keys():
        raise UserError(f"{folder} is for another class than {type(lm).__name__}: merge it with peft, and give that")
    if absent := [name for name in factors if plain_path(name) not in ours]:
        warn(
            f"{folder} also adapts {len(absent)} layers outside the text part, such as {absent[0]}, which are left out"
        )
    for name, (down, up) in factors.items():
        if name not in absent:
            ours[plain_path(name)].weight.data += up.float() @ down.float()
            quantize.note_merge(ours[plain_path(name)], down, up)
    lm.load_state_dict(others, strict=False)
    return True


class Overlay:
    """Factors on a model that is already on its device. They count only inside `with overlay():`."""

    def __init__(self, lm: Any, changes: list[Factors], dtype: torch.dtype, device: torch.device) -> None:
        self._is_on = False
        torch._dynamo.config.skip_nnmodule_hook_guards = False  # or another model's compiled block would serve for ours
        for name, factors in (each for change in changes for each in change.items()):
            # The hooks stay: a compiled block would not notice one that came later.
            down, up = (factor.to(device, dtype) for factor in factors)
            layers(lm)[plain_path(name)].register_forward_hook(functools.partial(self._add, down, up))

    def _add(self, down: Tensor, up: Tensor, _: nn.Module, inputs: tuple[Tensor], outputs: Tensor) -> Tensor:
        return outputs + F.linear(F.linear(inputs[0], down), up) if self._is_on else outputs

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        self._is_on = True
        try:
            yield
        finally:
            self._is_on = False
