"""The LM head, a chunk of positions at a time, so that no tensor holds every position's logits."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from fastpath import products

_CHUNK = 2**26  # logits alive at once: 256 MiB, whatever the vocabulary


class TokenRows(NamedTuple):
    """What training adds to a few tokens' rows of a frozen head."""

    ids: Tensor  # [tokens]
    added: Tensor  # [tokens, hidden]


@dataclass(frozen=True)
class Head:
    """An LM head holds all that is needed to turn hidden states into logits."""

    weight: Tensor  # [vocabulary, hidden]
    bias: Tensor | None
    scale: float  # the family's own logit scale, divided by the temperature
    cap: float | None  # the logits' soft cap
    rows: TokenRows | None = None

    @staticmethod
    def of(lm: PreTrainedModel, temperature: float) -> "Head":
        """Return the model's head. Under FSDP, its weight is whole only in the model's `forward` and in the sampler."""
        layer = lm.get_output_embeddings()
        config = lm.config.get_text_config()
        multiplier = getattr(config, "logit_scale", None) or 1
        divisor = getattr(config, "logits_scaling", None) or 1
        cap = getattr(config, "final_logit_softcapping", None)
        rows = None
        if getattr(layer, "uses_token_rows", False):
            rows = TokenRows(layer.token_ids, layer.token_rows)
        return Head(layer.weight, layer.bias, multiplier / divisor / temperature, cap, rows)

    def copy(self) -> "Head":
        """Return a copy that stays valid after FSDP frees the gathered weight. Gradients still reach that weight."""
        bias = None if self.bias is None else self.bias.clone()
        rows = None if self.rows is None else TokenRows(self.rows.ids, self.rows.added.clone())
        return Head(self.weight.clone(), bias, self.scale, self.cap, rows)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits in fp32: [positions, vocabulary]."""
        hidden = hidden.to(self.weight.dtype)  # some trunks end in fp32 whatever their weights
        logits = products.linear(hidden, self.weight, self.bias).float()
        if self.rows:
            logits.index_add_(-1, self.rows.ids, F.linear(hidden.float(), self.rows.added.float()))
        if self.cap:
            logits = logits.div_(self.cap).tanh_() * self.cap
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def logprobs(self, hidden: Tensor, labels: Tensor, compile: bool = False) -> Tensor:
        """Return each label's log-prob: [positions].

        The backward pass computes each chunk's logits again, except those of the last chunk, often the only one.
        """
        hidden = hidden.to(self.weight.dtype)
        is_compiled = compile and len(hidden) > 0
        if not self.rows and not is_compiled:
            return _Logprobs.apply(hidden, self.weight, self.bias, labels, self.scale, self.cap)
        max_logits = 2 * _CHUNK if compile else _CHUNK // 2  # fused, a chunk's logits are never upcast to fp32
        size = max(1, max_logits // len(self.weight))
        *early, last = zip(hidden.split(size), labels.split(size))
        of_chunk = compiled(_label_logprobs) if is_compiled else _label_logprobs
        parts = [checkpoint(of_chunk, self, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in early]
        return torch.cat([*parts, of_chunk(self, *last)])


class Distribution(NamedTuple):  # a tuple, so that FSDP finds the tensor in a model's output
    """A model's next-token distribution at each target, held as what it is computed from."""

    hidden: Tensor  # [targets, hidden], or with no head the logits themselves
    head: Head | None

    def at(self, targets: Tensor) -> "Distribution":
        """Return the distribution at only these of the targets."""
        return Distribution(self.hidden[targets], self.head)

    def measure(self, function: Callable[..., Tensor], *others: "Distribution") -> Tensor:
        """Apply `function` to the log-probs of this distribution and the others, and return [targets].

        The function gets a chunk of targets at a time, [chunk, vocabulary], and the backward pass computes each chunk
        again. Heads that are padded to different sizes, as within one family, are compared on the tokens that all have.
        """
        heads = [each.head for each in (self, *others)]
        vocabulary = self.hidden.shape[1] if self.head is None else len(self.head.weight)

        def of_chunk(*hidden: Tensor) -> Tensor:
            logits = [x if head is None else head.logits(x) for head, x in zip(heads, hidden)]
            shared_vocabulary = min(x.shape[1] for x in logits)
            return function(*(x[:, :shared_vocabulary].log_softmax(1) for x in logits))

        size = max(1, _CHUNK // 4 // vocabulary)  # autograd holds several tensors of this size
        chunks = zip(*(each.hidden.split(size) for each in (self, *others)))
        parts = [checkpoint(of_chunk, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]
        return torch.cat(parts)


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile the function once, for every caller and every length of input."""
    return torch.compile(function, dynamic=True)


def _label_logprobs(head: Head, hidden: Tensor, labels: Tensor) -> Tensor:
    return -F.cross_entropy(head.logits(hidden), labels, reduction="none")


class _Softmax(NamedTuple):
    """A chunk's log-probs, and what their gradient is computed from."""

    logprobs: Tensor  # [chunk] of the labels
    exps: Tensor  # [chunk, vocabulary] the softmax's numerators
    total: Tensor  # [chunk, 1] its denominator
    slope: Tensor | None  # [chunk, vocabulary] the soft cap's derivative


def _softmax(head: Head, hidden: Tensor, labels: Tensor) -> _Softmax:
    logits = head.logits(hidden)  # [chunk, vocabulary]
    slope = 1 - (logits / (head.cap * head.scale)).square_() if head.cap else None
    logits.sub_(logits.amax(1, keepdim=True))
    label_logits = logits.gather(1, labels[:, None])
    exps = logits.exp_()
    total = exps.sum(1, keepdim=True)
    logprobs = (label_logits - total.log())[:, 0]
    return _Softmax(logprobs, exps, total, slope)


class _Logprobs(torch.autograd.Function):
    """This saves memory without the compiler: one buffer holds a chunk's logits, then exponentials, then gradient."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, scale: float, cap: float | None
    ) -> Tensor:
        size = max(1, _CHUNK // len(weight))
        ctx.chunks = [slice(start, start + size) for start in range(0, len(hidden), size)]
        ctx.scale = scale
        ctx.cap = cap
        ctx.kept = None  # the last chunk's softmax
        ctx.save_for_backward(hidden, weight, bias, labels)
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        for chunk in ctx.chunks:
            ctx.kept = None  # free the chunk before
            ctx.kept = _softmax(Head(weight, bias, scale, cap), hidden[chunk], labels[chunk])
            logprobs[chunk] = ctx.kept.logprobs
        return logprobs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels = ctx.saved_tensors
        head = Head(weight, bias, ctx.scale, ctx.cap)
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for chunk in reversed(ctx.chunks):
            softmax = ctx.kept or _softmax(head, hidden[chunk], labels[chunk])
            # d logprob / d logits = one_hot(label) - softmax
            upstream = grad[chunk, None] * ctx.scale
            grad_logits = softmax.exps.mul_(-upstream / softmax.total)
            grad_logits.scatter_add_(1, labels[chunk, None], upstream)
            if softmax.slope is not None:
                grad_logits.mul_(softmax.slope)
            grad_logits = grad_logits.to(weight.dtype)
            grad_hidden[chunk] = products.linear(grad_logits, weight.T)
            if grad_weight is not None and products.takes_onednn(weight):
                grad_weight += products.linear(hidden[chunk].T, grad_logits.T).T
            elif grad_weight is not None:
                grad_weight.addmm_(grad_logits.T, hidden[chunk])
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0)
            # Free this chunk's buffers before the next chunk's are made.
            ctx.kept = None
            del softmax, grad_logits
        return grad_hidden, grad_weight, grad_bias, None, None, None
