"""Each fast path beside the model's own forward, on a few random tokens.

A fast path may differ by what the model's own rounding does. To measure that, that forward runs again with the
last bit of each embedding disturbed, which makes every later sum round afresh.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import common
from fastpath import recurrent
from fastpath.attention import trunk_of
from fastpath.head import Head
from fastpath.paths import WithPaths
from fastpath.trunk import hidden_states

_MARGIN = 3  # times the model's own rounding
_IDS = 32


class Mismatch(Exception):
    """A fast path ran, and was wrong. The message says how."""


class TooFar(Mismatch):
    """By more than rounding."""


def last_bit(dtype: torch.dtype) -> float:
    """In fp32, kernels that sum in another order differ by more than one bit, and there is room to allow it."""
    return max(torch.finfo(dtype).eps / 2, 2**-18)


def _normal(like: Tensor, seed: int) -> Tensor:
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed)).to(like.device)


def disturbed(lm: Any) -> Any:
    def hook(_: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return (output * (1 + last_bit(output.dtype) * _normal(output, 0))).to(output.dtype)

    return lm.get_input_embeddings().register_forward_hook(hook)


def compare(what: str, error: Tensor, rounding: Tensor) -> None:
    ours, own = (float(x.float().square().mean().sqrt()) for x in (error, rounding))
    if not ours <= _MARGIN * own:
        raise TooFar(f"its {what} differ from the model's own by {ours:.1e}, where rounding explains {own:.1e}")


def uncompiled() -> Any:
    return torch.compiler.set_stance("force_eager")


def padded(rows: Sequence[np.ndarray], filler: int, width: int, device: torch.device) -> Tensor:
    padded = [np.pad(row, (0, width - len(row)), constant_values=filler) for row in rows]
    return common.to_device(np.array(padded, np.int64), device)


class Own:
    """The trunk's own hidden states and gradients, for packed examples to be compared with.

    Some ids are decoys, which no scored position may see. Their gradient is then exactly 0, at any precision.
    """

    def __init__(self, model: WithPaths, dtype: torch.dtype) -> None:
        """The model may be sharded, and compute in another `dtype` than its weights'."""
        self._model, self._lm, self._dtype, self._device = model, model.lm, dtype, model.device
        vocabulary = model.lm.get_input_embeddings().weight.shape[0]
        self._count = min(_IDS, vocabulary)
        self._decoy = (vocabulary - self._count) // 2  # special tokens lie at the ends
        self._results = functools.cache(self._run)

    def _examples(self, attempt: int) -> list[common.Example]:
        ids = self._decoy + 1 + np.random.default_rng(attempt).integers(self._count - 1, size=24)
        decoys, unscored, scored = np.full(3, self._decoy), np.zeros(3, bool), np.ones(7, bool)
        return [
            common.Example(decoys, (decoys,), (unscored,)),
            common.Example(ids[:5], (decoys, ids[5:12], ids[12:15]), (unscored, scored, scored[:3])),
            common.Example(ids[15:17], (ids[17:],)),
        ]

    @contextlib.contextmanager
    def _handles(self) -> Iterator[Tensor]:
        """Zeros that are added to the embeddings, a row for each id. Their gradient does not depend on a layout."""
        embedding = self._lm.get_input_embeddings()
        shape = (self._count, embedding.weight.shape[1])
        handles = torch.zeros(shape, dtype=self._dtype, device=self._device, requires_grad=True)

        def hook(_: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            return output + handles[(inputs[0] - self._decoy).clamp(0, self._count - 1)]

        with embedding.register_forward_hook(hook), torch.enable_grad():
            yield handles

    def _with_gradient(self, forward: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
        with self._handles() as handles:
            hidden = self._model.inside(forward).float()
            (gradient,) = torch.autograd.grad((hidden * _normal(hidden, 1)).sum(), handles)
        return hidden.detach(), gradient.float()

    def _run(self, attempt: int, disturb: bool) -> tuple[Tensor, Tensor]:
        pairs = [(e.prompt, c) for e in self._examples(attempt) for c in e.continuations if c[0] != self._decoy]
        ids = padded([np.concatenate(pair) for pair in pairs], self._decoy, 13, self._device)

        def forward() -> Tensor:
            hidden = trunk_of(self._lm)(input_ids=ids, use_cache=False)[0]
            return torch.cat([row[len(p) - 1 : len(p) + len(c) - 1] for row, (p, c) in zip(hidden, pairs)])

        with disturbed(self._lm) if disturb else contextlib.nullcontext(), uncompiled():
            return self._with_gradient(forward)

    def sees_later_tokens(self) -> bool:
        return bool(self._results(0, False)[1][0].abs().sum() > 0)

    def _ignores_positions(self) -> bool:
        """With small weights positions hardly show. A recurrent model may need none."""
        batch = common.pack(self._examples(0)[2:], True, self._device)
        moved = replace(batch, position_ids=batch.position_ids * 2)
        both = [self._model.inside(functools.partial(hidden_states, self._lm, each)) for each in (batch, moved)]
        return torch.equal(*both) and not recurrent.mixers(self._lm)

    def check_trunk(self, attempt: int) -> None:
        """Every pass comes before any verdict, so that all ranks make the same collective calls."""
        batch = common.pack(self._examples(attempt), self._model.packed, self._device)
        ours = self._with_gradient(lambda: hidden_states(self._lm, batch)[batch.sources])
        own, perturbed = self._results(attempt, False), self._results(attempt, True)
        with uncompiled():
            if batch.packed and self._ignores_positions():
                raise Mismatch("it does not read the positions that it is given")
        if ours[1][0].any():
            raise Mismatch("a token then sees its neighbours in the row")
        for what, mine, exact, rounded in zip(("hidden states", "gradients"), ours, own, perturbed):
            compare(what, mine - exact, rounded - exact)


def check_head(policy: WithPaths, attempt: int) -> None:
    lm, layer = policy.lm, policy.lm.get_output_embeddings()
    if type(layer) is not nn.Linear:
        raise Mismatch("its head is not a linear layer")
    vocabulary = lm.get_input_embeddings().weight.shape[0]
    ids = common.to_device(np.random.default_rng(attempt).integers(vocabulary, size=(1, 6)), policy.device)

    def logits() -> tuple[Tensor, Tensor, Tensor]:
        """What goes into the head is scaled up, since a soft cap leaves small logits as they are."""
        ours = Head.of(lm, 1.0).logits(trunk_of(lm)(input_ids=ids, use_cache=False)[0][0] * 256)
        with layer.register_forward_pre_hook(lambda _, inputs: (inputs[0] * 256,)):
            own = lm(input_ids=ids, use_cache=False).logits[0].float()
            with disturbed(lm):
                rounded = lm(input_ids=ids, use_cache=False).logits[0].float()
        return ours, own, (rounded - own).abs() + last_bit(layer.weight.dtype) * own.abs()

    with uncompiled():
        ours, own, rounding = policy.inside(logits)
    compare("logits", ours - own, rounding)
