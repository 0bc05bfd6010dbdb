"""LoRA through peft: which layers get adapters, merging them, and a reward's adapter on another model's weights."""

import contextlib
import copy
import functools
import json
import re
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastpath.paths import blocks, plain_path
from plumbing.console import UserError, say, warn
from plumbing.models import quantize
from plumbing.storage.state import local

if TYPE_CHECKING:  # peft is optional
    from peft import LoraConfig, PeftModel
    from peft.tuners.lora import LoraLayer

# These families read some layers' weights without calling the layers, so an adapter there would do nothing.
_STATE_SPACE = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
_NOT_PLAIN = ["use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "target_parameters", "lora_bias"]
_NOT_PLAIN += ["alora_invocation_tokens", "layer_replication", "trainable_token_indices"]
_KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # ways to start an adapter. Others change its base.
Factors = dict[str, tuple[Tensor, Tensor]]  # by layer: down, and up with its scale


class _Lora(NamedTuple):
    """A layer's adapter adds `scale * up @ down` to its weight."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


def import_peft() -> types.ModuleType:
    try:
        import peft.helpers
    except ImportError:
        raise UserError("LoRA needs peft: pip install peft") from None
    return peft


def layers(lm: PreTrainedModel) -> dict[str, Any]:
    """Return the model's modules of every kind, under names that are alike with and without a vision tower."""
    return {plain_path(name): layer for name, layer in lm.named_modules()}


def _targets(lm: PreTrainedModel) -> dict[str, nn.Module]:
    """Return the linear layers that get an adapter, by their names within a block."""
    skipped = ("out_proj", "dt_proj") if lm.config.model_type in _STATE_SPACE else ()
    targets = {}
    for block in blocks(lm):
        for name, layer in block.named_modules():
            is_linear = isinstance(layer, nn.Linear | transformers.Conv1D)
            is_router = "Router" in type(layer).__name__  # it returns more than a product
            if is_linear and not is_router and not name.endswith(skipped):
                targets[name] = layer
    return targets


def _fused_experts(lm: PreTrainedModel) -> set[str]:
    """Return the names, within a block, of the weights that hold a matrix for each expert."""
    return {name for block in blocks(lm) for name, x in block.named_parameters() if x.dim() == 3 and "expert" in name}


def config(lm: PreTrainedModel, rank: int, alpha: float | None, experts: bool) -> "LoraConfig":
    """Return peft's config for adapters on the text blocks' linear layers, and with `experts` on fused experts."""
    text_blocks = blocks(lm)  # a vision tower has blocks too
    path = next(name for name, module in lm.named_modules() if module is text_blocks)
    targets = _targets(lm)
    any_target = "|".join(map(re.escape, sorted(targets)))
    return import_peft().LoraConfig(
        r=rank,
        lora_alpha=alpha or 2 * rank,
        target_modules=rf"(.*\.)?{re.escape(path)}\.\d+\.({any_target})",
        target_parameters=sorted(_fused_experts(lm)) if experts else None,
        fan_in_fan_out=any(isinstance(layer, transformers.Conv1D) for layer in targets.values()),
    )


def _listed(names: Collection[str]) -> str:
    """Join the names for a message. Those that differ only by an index appear once, with N in its place."""
    return ", ".join(sorted({re.sub(r"\.\d+", ".N", name) for name in names}))


def describe(lm: PreTrainedModel, experts: bool) -> None:
    """Say which layers will have adapters, and warn of the weight matrices that will have none."""
    fused_experts = _fused_experts(lm)
    if experts and not fused_experts:
        raise UserError("--lora-experts does nothing, since this model has no fused experts: leave it out")
    targets = set(_targets(lm))
    if experts:
        targets |= fused_experts
    say(f"LoRA adapters are on {_listed(targets)}")
    matrices = {name for block in blocks(lm) for name, weight in block.named_parameters() if weight.dim() > 1}
    frozen = {name.removesuffix(".weight") for name in matrices} - targets
    if frozen:
        fix = "To train them, leave out --lora-rank"
        if frozen & fused_experts:
            fix = "To train the experts, add --lora-experts"
        warn(f"these get no adapter, and stay as they are: {_listed(frozen)}. {fix}.")


def _is_on_experts(layer: "LoraLayer") -> bool:
    """Is this an adapter on fused experts? peft wraps the experts' module once for each of its weights."""
    return hasattr(layer, "parameter_name")


def layers_with(model: nn.Module) -> list["LoraLayer"]:
    """Return the model's linear layers and fused experts that have a plain LoRA adapter."""
    adapted = [layer for layer in model.modules() if hasattr(layer, "lora_A")]
    return [x for x in adapted if isinstance(getattr(x.lora_A, "default", None), nn.Linear) and not x.lora_variant]


def _factors(layer: "LoraLayer") -> _Lora:
    return _Lora(layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"])


def _adapted_forward(layer: "LoraLayer", inputs: Tensor) -> Tensor:
    outputs = layer.base_layer(inputs)
    down, up, scale = _factors(layer)
    if not scale:  # the adapter is switched off, so that the model serves as the reference
        return outputs
    low_rank = F.linear(inputs, down.to(inputs.dtype)).flatten(0, -2)
    return torch.addmm(outputs.flatten(0, -2), low_rank, up.to(inputs.dtype).T, alpha=scale).view_as(outputs)


def compute_as_the_base(lm: PreTrainedModel) -> None:
    """Make the adapters compute in their base layers' dtype, and not at all while their scale is 0.

    peft's own forward casts each layer's input to the adapter's fp32, and always runs the adapter.
    """
    for layer in layers_with(lm):
        if _is_on_experts(layer):
            continue
        if isinstance(layer.lora_dropout["default"], nn.Identity) and layer.lora_B["default"].bias is None:
            layer.forward = types.MethodType(_adapted_forward, layer)


def update_of(layer: "LoraLayer", whole: Callable[[Tensor], Tensor]) -> Tensor:
    """Return what a layer's adapter adds to its weight, in fp32. `whole` gathers a sharded factor."""
    down, up, scale = _factors(layer)
    update = scale * whole(up.detach()).float() @ whole(down.detach()).float()
    return update.T if layer.fan_in_fan_out else update


def merged_copy(layer: "LoraLayer") -> nn.Module:
    """Return a new layer, with no adapter, that computes what this one does now."""
    if _is_on_experts(layer):
        experts = merged_copy(layer.base_layer) if _is_on_experts(layer.base_layer) else copy.copy(layer.base_layer)
        fused = nn.Parameter(layer.get_param() + layer.get_delta_weight("default"))
        experts._parameters = experts._parameters | {layer.parameter_name: fused}
        return experts
    base = layer.base_layer
    down, up, scale = _factors(layer)
    weight = base.weight.T if layer.fan_in_fan_out else base.weight
    plain = nn.Linear(1, 1, bias=False, device="meta")
    plain.weight = nn.Parameter(torch.addmm(weight.float(), up.float(), down.float(), alpha=scale).to(weight.dtype))
    if base.bias is not None:
        plain.bias = nn.Parameter(base.bias.detach())
    return plain


@contextlib.contextmanager
def disturbed(model: nn.Module) -> Iterator[None]:
    """Give the adapters random weights for a while, so that each adds about a tenth of its layer's input.

    A new adapter adds 0, which would hide any fault in it from a check.
    """
    shards = [local(_factors(layer).up.detach()) for layer in layers_with(model)]
    originals = [shard.clone() for shard in shards]
    generator = torch.Generator().manual_seed(0)
    try:
        for layer, shard in zip(layers_with(model), shards):
            deviation = 0.2 / (_factors(layer).scale * shard.shape[1] ** 0.5)
            shard.copy_(torch.randn(shard.shape, generator=generator) * deviation)
        yield
    finally:
        for shard, original in zip(shards, originals):
            shard.copy_(original)


def merged(wrapped: "PeftModel") -> PreTrainedModel:
    """Merge the adapters into their base, and return it. Each layer notes what was added to it, for --quantize."""
    for layer in wrapped.modules():
        for name, down in getattr(layer, "lora_A", {}).items():
            if isinstance(down, nn.Linear) and not layer.lora_variant and not _is_on_experts(layer):
                scaled_up = layer.lora_B[name].weight.data * layer.scaling[name]
                quantize.note_merge(layer.base_layer, down.weight.data, scaled_up)
    return wrapped.merge_and_unload()


def is_plain(settings: Mapping[str, Any]) -> bool:
    """Does the adapter with this config only add a low-rank product to each of its layers?"""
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


def merged_and_checked(wrapped: "PeftModel", name: str) -> PreTrainedModel:
    """Merge an adapter that is more than plain LoRA in the blocks, and refuse it if merging changes the logits."""
    lm = wrapped.get_base_model()
    ids = torch.arange(8)[None]
    with torch.no_grad():
        before = wrapped.eval()(input_ids=ids).logits
        _untie_if_adapted(lm)
        lm = merged(wrapped)
        after = lm(input_ids=ids).logits
        if not (after - before).norm() <= 1e-3 * before.norm():
            raise UserError(f"{name} computes something else once it is merged into its base: give a whole model")
    head = lm.get_output_embeddings()
    if head is not None and head.weight is not lm.get_input_embeddings().weight:
        lm.config.tie_word_embeddings = False
        lm.config.get_text_config().tie_word_embeddings = False
    return lm


def _untie_if_adapted(lm: PreTrainedModel) -> None:
    """If the head or the embedding has an adapter, copy the head's weight, so that a merge cannot change both."""
    head = lm.get_output_embeddings()
    if head is None:
        return
    if hasattr(head, "base_layer") or hasattr(lm.get_input_embeddings(), "base_layer"):
        layer = getattr(head, "base_layer", head)
        layer.weight = nn.Parameter(layer.weight.detach().clone())


class SavedAdapter(NamedTuple):
    factors: Factors
    other_tensors: dict[str, Tensor]  # such as a reward model's head


def read(folder: Path) -> SavedAdapter | None:
    """Read a saved adapter, or return None if it is not plain LoRA."""
    settings = json.loads((folder / "adapter_config.json").read_text())
    if not is_plain(settings):
        return None
    saved = import_peft().load_peft_weights(str(folder), device="cpu")
    saved = {key.removeprefix("base_model.model."): tensor for key, tensor in saved.items()}
    alpha = settings["lora_alpha"]
    layer_names = [key.removesuffix(".lora_A.weight") for key in saved if ".lora_A." in key]
    factors = {}
    for name in layer_names:
        down = saved.pop(f"{name}.lora_A.weight")
        up = saved.pop(f"{name}.lora_B.weight")
        factors[name] = (down, up * alpha / settings["r"])
    return SavedAdapter(factors, saved)


def merge_renamed(lm: PreTrainedModel, folder: Path, saved: Collection[str]) -> bool:
    """Merge an adapter that was trained on a multimodal class into its text part alone, or the reverse.

    The layers' names differ between the two, so peft would silently pass over such an adapter.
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
    """This adds adapters to a model that is already on its device. They act only inside `with overlay():`."""

    def __init__(self, lm: PreTrainedModel, changes: list[Factors], dtype: torch.dtype, device: torch.device) -> None:
        self._is_on = False
        torch._dynamo.config.skip_nnmodule_hook_guards = False  # or another model's compiled block would serve for ours
        for change in changes:
            for name, factors in change.items():
                down, up = (factor.to(device, dtype) for factor in factors)
                # The hooks stay: a compiled block would not notice one that came later.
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
