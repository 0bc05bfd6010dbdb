"""How many positions a model has, and rotary frequencies that change with a sequence's length."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F


def _rope(config: Any) -> dict[str, Any]:
    """Where each kind of layer has its own, as in Gemma 3, this has no type, and the stated length is scaled."""
    return getattr(config, "rope_parameters", None) or {}


def stated_positions(config: Any) -> int | None:
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return limit if limit and limit > 0 else None


def max_positions(config: Any) -> int | None:
    """With RoPE scaling, the scaled length. Some configs state that, and some the length before scaling."""
    config = config.get_text_config()
    rope, stated = _rope(config), stated_positions(config)
    if not stated or rope.get("rope_type", "default") in ("default", "proportional"):
        return stated
    original = rope.get("original_max_position_embeddings") or stated
    return stated if stated > original else max(stated, int(original * (rope.get("factor") or 1)))


def steady_positions(config: Any) -> int | None:
    """Past this length, dynamic RoPE and LongRoPE change a whole batch's frequencies. None for all other kinds."""
    config = config.get_text_config()
    if _rope(config).get("rope_type") == "longrope":
        return _rope(config).get("original_max_position_embeddings") or config.original_max_position_embeddings
    return stated_positions(config) if _rope(config).get("rope_type") == "dynamic" else None


@contextlib.contextmanager
def each_row_alone(lm: Any, lengths: Sequence[int]) -> Iterator[None]:
    """Inside, each padded row gets the frequencies of its own length, and not those of the longest."""

    def by_row(module: Any, args: tuple, kwargs: dict, _: Any) -> tuple[torch.Tensor, ...]:
        rows = []
        for length in lengths:
            places = torch.arange(length, device=args[0].device)[None]
            module.forward(args[0], places[:, :1])  # it keeps the longest length that it has seen, until a short one
            rows.append([F.pad(x, (0, 0, 0, max(lengths) - length)) for x in module.forward(args[0], places)])
        return tuple(map(torch.cat, zip(*rows)))

    with contextlib.ExitStack() as hooks:
        if lengths and (steady := steady_positions(lm.config)) and max(lengths) > steady:
            for module in (module for module in lm.modules() if hasattr(module, "rope_type")):
                hooks.enter_context(module.register_forward_hook(by_row, with_kwargs=True))
        yield
