"""Train a few tokens' rows of a frozen embedding and LM head, as a small tensor that is added to them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NAME = "token_rows"  # of the parameter, [tokens, hidden], on each of the two layers. `token_ids` says which rows.


def _embedded(layer: Any, inputs: tuple[Tensor], outputs: Tensor) -> Tensor:
    if not layer.uses_token_rows:
        return outputs
    added = (inputs[0][..., None] == layer.token_ids).to(outputs.dtype) @ layer.token_rows.to(outputs.dtype)
    return outputs + added * getattr(layer, "embed_scale", 1)  # Gemma scales inside the layer


def _logits(layer: Any, inputs: tuple[Tensor], outputs: Tensor) -> Tensor:
    if not layer.uses_token_rows:
        return outputs
    return outputs.index_add(-1, layer.token_ids, F.linear(inputs[0], layer.token_rows.to(outputs.dtype)))


def add(lm: Any, ids: Sequence[int]) -> None:
    """They start at 0. Layers that share their weight share them too."""
    by_weight: dict[Tensor, nn.Parameter] = {}
    for layer, hook in ((lm.get_input_embeddings(), _embedded), (lm.get_output_embeddings(), _logits)):
        if layer is not None:
            zeros = nn.Parameter(torch.zeros(len(ids), layer.weight.shape[1]))
            layer.token_rows, layer.uses_token_rows = by_weight.setdefault(layer.weight, zeros), True
            layer.register_buffer("token_ids", torch.tensor(ids), persistent=False)
            layer.token_rows_hook = layer.register_forward_hook(hook)


def layers_with(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if hasattr(layer, NAME)]


def merge(lm: Any) -> None:
    """Add them into the weights of a whole model, which is then a plain one again."""
    for weight, layer in {layer.weight: layer for layer in layers_with(lm)}.items():
        weight.data[layer.token_ids] += layer.token_rows.data
    for layer in layers_with(lm):
        layer.token_rows_hook.remove()
        del layer.token_rows, layer.token_ids, layer.uses_token_rows, layer.token_rows_hook


@contextlib.contextmanager
def unused(model: nn.Module) -> Iterator[None]:
    """Inside, the rows are the starting model's."""
    before = {layer: layer.uses_token_rows for layer in layers_with(model)}
    try:
        for layer in before:
            layer.uses_token_rows = False
        yield
    finally:
        for layer, was_used in before.items():
            layer.uses_token_rows = was_used
