"""Which fast paths a model takes: one frozen value, which plumbing/models/probe.py decides at start-up."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from fastpath import attention, fusing, recurrent

Attention = Literal["varlen", "sdpa", "eager", "rows"]
EngineKind = Literal["ragged", "even", "padded", "single"]


@dataclass(frozen=True)
class Paths:
    """The defaults take no fast path, and are right for any causal LM."""

    attention: Attention = "rows"  # by segments with one of three kernels, or unpacked
    head: Literal["chunks", "whole"] = "whole"  # our chunks at the targets, or the model's own logits
    # Our engine with ragged or even rows, or `generate` padded or a prompt at a time. None is not chosen yet.
    sampler: EngineKind | None = None
    graph: bool = False  # replay the decode step as a CUDA graph
    cache_width: int | None = None  # numbers that our cache holds for a token, over all layers
    state_bytes: int = 0  # of a row's recurrent state there
    fused_norms: bool = False  # RMSNorm as one kernel
    fused_rotations: bool = False  # a rotary embedding as three kernels
    packed_mixers: bool = False  # a recurrent layer takes sequences of any lengths in one call


class WithPaths(nn.Module):
    """A transformers model, and the fast paths that it takes."""

    def __init__(self, lm: Any) -> None:
        super().__init__()
        self.lm = lm
        self.paths = Paths()
        # The parts that the start-up check has yet to try, each with the longest row and the model's name
        self.unchecked: dict[str, tuple[int, str]] = {}
        # These are set as it is placed.
        self.device, self.micro_batch_tokens = torch.device("cpu"), 512
        self.stays_whole = self.is_replicated = False  # see gathering.py

    @property
    def root(self) -> "WithPaths":
        """What holds the weights. A view of this model has the same."""
        return self

    def require_layout(self, packed: bool) -> None:
        if packed and not self.packed:
            raise ValueError("this model cannot read a packed batch: list it among the models given to micro_batches")

    def inside(self, function: Callable[[], Any]) -> Any:
        """For the start-up check, which registers it with FSDP: the function then finds the root's weights whole."""
        return function()

    def take(self, paths: Paths) -> None:
        attention.use_kernel(self.lm, paths.attention if paths.attention in attention.KERNELS else None)
        recurrent.use_layouts(self.lm, paths.packed_mixers)
        if paths.fused_norms != self.paths.fused_norms:
            fusing.fuse_norms(self.lm, paths.fused_norms)
        if paths.fused_rotations != self.paths.fused_rotations:
            fusing.fuse_rotations(self.lm, paths.fused_rotations)
        self.paths = paths

    @property
    def packed(self) -> bool:
        return self.paths.attention != "rows"

    @property
    def direct_head(self) -> bool:
        return self.paths.head == "chunks"

    @property
    def own_cache(self) -> bool:
        return self.paths.sampler in ("even", "ragged")


def text_part(model: nn.Module) -> nn.Module:
    """A multimodal model's language model, or else all of it."""
    return next((part for name, part in model.named_modules() if name.split(".")[-1] == "language_model"), model)


def plain_path(name: str) -> str:
    """A layer's or a weight's name, alike in a multimodal class and in the class of its text part alone."""
    return name.replace("language_model.", "")


def blocks(model: nn.Module) -> nn.ModuleList:
    """A transformer's layers: its largest list of modules."""
    lists = [module for module in text_part(model).modules() if isinstance(module, nn.ModuleList)]
    return max(lists, key=lambda modules: sum(p.numel() for p in modules.parameters()), default=nn.ModuleList())
