"""How many positions a model has, and rotary frequencies that change with a sequence's length."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel


def _rope(config: PreTrainedConfig) -> dict[str, Any]:
    """Return the config's RoPE parameters.

    Gemma 3 has a set for each kind of layer. It shows no `rope_type` here, and its stated length is the scaled one.
    """
    return getattr(config, "rope_parameters", None) or {}


def stated_positions(config: PreTrainedConfig) -> int | None:
    """Return the context length that the config states, or None if it states none."""
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return limit if limit and limit > 0 else None


def max_positions(config: PreTrainedConfig) -> int | None:
    """Return the context length after any RoPE scaling. Some configs state that, and some the length before it."""
    config = config.get_text_config()
    rope = _rope(config)
    stated = stated_positions(config)
    if not stated or rope.get("rope_type", "default") in ("default", "proportional"):
        return stated
    original = rope.get("original_max_position_embeddings") or stated
    if stated > original:
        return stated
    scaled = int(original * (rope.get("factor") or 1))
    return max(stated, scaled)


def steady_positions(config: PreTrainedConfig) -> int | None:
    """Return the length past which dynamic RoPE or LongRoPE changes a whole batch's frequencies, or else None."""
    config = config.get_text_config()
    rope = _rope(config)
    if rope.get("rope_type") == "longrope":
        return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
    if rope.get("rope_type") == "dynamic":
        return stated_positions(config)
    return None


@contextlib.contextmanager
def each_row_alone(lm: PreTrainedModel, lengths: Sequence[int]) -> Iterator[None]:
    """Give each padded row the rotary frequencies of its own length, and not those of the longest row."""

    def embed_by_row(rotary: nn.Module, args: tuple[Tensor, ...], _kwargs: dict, _output: object) -> tuple[Tensor, ...]:
        hidden = args[0]
        rows = []
        for length in lengths:
            position_ids = torch.arange(length, device=hidden.device)[None]
            rotary.forward(hidden, position_ids[:, :1])  # a short input makes it forget the longest that it has seen
            cos_and_sin = rotary.forward(hidden, position_ids)
            rows.append([F.pad(x, (0, 0, 0, max(lengths) - length)) for x in cos_and_sin])
        return tuple(map(torch.cat, zip(*rows)))

    with contextlib.ExitStack() as hooks:
        steady = steady_positions(lm.config) if lengths else None
        if steady and max(lengths) > steady:
            for module in lm.modules():
                if hasattr(module, "rope_type"):
                    hooks.enter_context(module.register_forward_hook(embed_by_row, with_kwargs=True))
        yield
