"""Train a few tokens' rows of a frozen embedding and LM head, as a small tensor that is added to them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Protocol, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

NAME = "token_rows"  # of the parameter, [tokens, hidden], on each of the two layers. `token_ids` says which rows.


class LayerWithRows(Protocol):
    """`add` gives these attributes to the embedding and to the LM head."""

    weight: Tensor  # [vocabulary, hidden]
    token_rows: nn.Parameter  # [tokens, hidden]
    token_ids: Tensor  # [tokens]
    uses_token_rows: bool
    token_rows_hook: RemovableHandle


def _add_to_embeddings(layer: LayerWithRows, inputs: tuple[Tensor], outputs: Tensor) -> Tensor:
    if not layer.uses_token_rows:
        return outputs
    one_hot = inputs[0][..., None] == layer.token_ids  # [..., tokens]
    added = one_hot.to(outputs.dtype) @ layer.token_rows.to(outputs.dtype)
    return outputs + added * getattr(layer, "embed_scale", 1)  # Gemma scales inside the layer


def _add_to_logits(layer: LayerWithRows, inputs: tuple[Tensor], outputs: Tensor) -> Tensor:
    if not layer.uses_token_rows:
        return outputs
    return outputs.index_add(-1, layer.token_ids, F.linear(inputs[0], layer.token_rows.to(outputs.dtype)))


def add(lm: PreTrainedModel, ids: Sequence[int]) -> None:
    """Give these tokens trainable rows, which start at 0. A head that is tied to the embedding shares its rows."""
    by_weight: dict[Tensor, nn.Parameter] = {}
    for layer, hook in ((lm.get_input_embeddings(), _add_to_embeddings), (lm.get_output_embeddings(), _add_to_logits)):
        if layer is not None:
            zeros = nn.Parameter(torch.zeros(len(ids), layer.weight.shape[1]))
            layer.token_rows = by_weight.setdefault(layer.weight, zeros)
            layer.uses_token_rows = True
            layer.register_buffer("token_ids", torch.tensor(ids), persistent=False)
            layer.token_rows_hook = layer.register_forward_hook(hook)


def layers_with(model: nn.Module) -> list[LayerWithRows]:
    """Return the model's layers that have trainable token rows."""
    return [cast(LayerWithRows, layer) for layer in model.modules() if hasattr(layer, NAME)]


def merge(lm: PreTrainedModel) -> None:
    """Add the trained rows into the weights of an unsharded model, which is then a plain one again."""
    by_weight = {layer.weight: layer for layer in layers_with(lm)}  # a tied weight gets its rows only once
    for weight, layer in by_weight.items():
        weight.data[layer.token_ids] += layer.token_rows.data
    for layer in layers_with(lm):
        layer.token_rows_hook.remove()
        del layer.token_rows, layer.token_ids, layer.uses_token_rows, layer.token_rows_hook


@contextlib.contextmanager
def unused(model: nn.Module) -> Iterator[None]:
    """Switch the trained rows off for a while, so that the embedding and the head are the starting model's."""
    before = {layer: layer.uses_token_rows for layer in layers_with(model)}
    try:
        for layer in before:
            layer.uses_token_rows = False
        yield
    finally:
        for layer, was_used in before.items():
            layer.uses_token_rows = was_used
