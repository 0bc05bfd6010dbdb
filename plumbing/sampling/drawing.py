"""From logits to a token."""

import torch
import torch.nn.functional as F
from torch import Tensor

from plumbing.sampling.engine import SamplingConfig

_BLOCK = 128
_NEVER = -1e30  # a logit whose probability is 0, and whose product with that is still 0


def draw(logits: Tensor, uniforms: Tensor) -> Tensor:
    """Draw a token for each row by inverse CDF. Return it, its log-prob and the entropy: [3, rows] in fp32.

    It finds a block of tokens, then one in that block. So no running sum is as long as the vocabulary, and
    compiled, nothing of that length is written.
    """
    rows, vocabulary = logits.shape
    shifted = (logits - logits.amax(1, keepdim=True)).clamp_(min=_NEVER)
    if vocabulary % _BLOCK:
        shifted = F.pad(shifted, (0, -vocabulary % _BLOCK), value=_NEVER)
    shifted = shifted.view(rows, -1, _BLOCK)
    weights = shifted.exp()
    cdf = weights.sum(2).cumsum(1)  # [rows, blocks], not normalised
    total = cdf[:, -1:]
    block, rest = _search(cdf, uniforms[:, None] * total)
    inside = shifted.gather(1, block[:, :, None].expand(-1, 1, _BLOCK))[:, 0]  # [rows, block]
    offset, _ = _search(inside.exp().cumsum(1), rest)
    tokens = (block * _BLOCK + offset).clamp(max=vocabulary - 1)
    logprobs = inside.gather(1, offset) - total.log()
    entropy = total.log() - weights.mul_(shifted).sum(2).sum(1, keepdim=True) / total
    return torch.stack([tokens.float(), logprobs, entropy])[:, :, 0]  # fp32 holds any token id exactly


def _search(cdf: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first index where `cdf` passes `target`, and what is left of the target there: both [rows, 1]."""
    target = target.minimum(cdf[:, -1:] * (1 - 2**-23))  # rounding must not carry it past the last possible token
    place = (cdf <= target).sum(1, keepdim=True).clamp(max=cdf.shape[1] - 1)
    return place, (target - F.pad(cdf, (1, 0)).gather(1, place)).clamp(min=0)


def truncated(logits: Tensor, top_k: int | None, top_p: float | None) -> Tensor:
    """Keep the k likeliest tokens, and of those the fewest that hold p of their probability. Ties all stay."""
    if top_k is None and top_p is None:
        return logits
    best = logits.topk(min(top_k or logits.shape[1], logits.shape[1])).values
    if top_p is not None:
        probabilities = best.softmax(1)
        best = best.masked_fill(probabilities.cumsum(1) - probabilities >= top_p, torch.inf)
    return logits.masked_fill(logits < best.amin(1, keepdim=True), _NEVER)


def most_likely(logits: Tensor) -> Tensor:
    """Return what `draw` does, for the first of each row's likeliest tokens."""
    logprobs = logits.log_softmax(1)
    tokens = logits.argmax(1)
    return torch.stack([tokens.float(), logprobs.amax(1), torch.special.entr(logprobs.exp()).sum(1)])


def choose(logits: Tensor, uniforms: Tensor, config: SamplingConfig) -> Tensor:
    """Choose a token for each row of logits, which the temperature has divided already. Return what `draw` does."""
    logits = truncated(logits, config.top_k, config.top_p)
    return most_likely(logits) if config.temperature == 0 else draw(logits, uniforms)
