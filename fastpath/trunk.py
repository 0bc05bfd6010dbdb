"""Run a transformers model on a `common.Batch`, by the fastest path that it has taken."""

from typing import Any

from torch import Tensor

from fastpath import attention, positions


def hidden_states(lm: Any, batch: Any, **kwargs: Any) -> Tensor:
    """Run a transformers model's trunk. Returns [rows * width, hidden]."""
    if batch.packed:
        return attention.trunk(lm, batch.input_ids, batch.position_ids, batch.segments, **kwargs)
    with positions.each_row_alone(lm, [sum(lengths) for lengths in batch.lengths]):
        return attention.trunk_of(lm)(input_ids=batch.input_ids, **{"use_cache": False} | kwargs)[0].flatten(0, 1)


class _WithItsHead:
    """A causal LM that poses as its own trunk, so that `hidden_states` gives its logits."""

    def __init__(self, lm: Any) -> None:
        self._lm = lm

    def base_model(self, **inputs: Any) -> tuple[Tensor]:
        return (self._lm(**inputs).logits,)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lm, name)


def all_logits(lm: Any, batch: Any) -> Tensor:
    """The plain path: the model's own head, at every position. Returns [rows * width, vocabulary]."""
    return hidden_states(_WithItsHead(lm), batch)
