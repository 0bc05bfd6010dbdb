"""The LM head, a chunk of positions at a time, so that no tensor holds every position's logits."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastpath import products

_CHUNK = 2**26  # logits alive at once: 256 MiB, whatever the vocabulary


@dataclass(frozen=True)
class Head:
    weight: Tensor
    bias: Tensor | None
    scale: float  # the family's own, over the temperature
    cap: float | None
    rows: tuple[Tensor, Tensor] | None = None  # token ids, and what training adds to their rows of a frozen weight

    @staticmethod
    def of(lm: Any, temperature: float) -> "Head":
        """Under FSDP the weight is whole only inside the model's `forward` and the sampler."""
        layer, config = lm.get_output_embeddings(), lm.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        rows = (layer.token_ids, layer.token_rows) if getattr(layer, "uses_token_rows", False) else None
        cap = getattr(config, "final_logit_softcapping", None)
        return Head(layer.weight, layer.bias, scale / temperature, cap, rows)

    def copy(self) -> "Head":
        """One that outlives FSDP's gathered weight. Gradients still reach that."""
        bias, rows = (
            None if self.bias is None else self.bias.clone(),
            self.rows and (self.rows[0], self.rows[1].clone()),
        )
        return Head(self.weight.clone(), bias, self.scale, self.cap, rows)

    def logits(self, hidden: Tensor) -> Tensor:
        """[positions, vocabulary] in fp32."""
        hidden = hidden.to(self.weight.dtype)  # some trunks end in fp32 whatever their weights
        logits = products.linear(hidden, self.weight, self.bias).float()
        if self.rows:
            logits.index_add_(-1, self.rows[0], F.linear(hidden.float(), self.rows[1].float()))
        if self.cap:
            logits = logits.div_(self.cap).tanh_() * self.cap
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def logprobs(self, hidden: Tensor, labels: Tensor, compile: bool = False) -> Tensor:
        """log_softmax(logits)[labels]. The last chunk, often the only one, is kept for the backward pass.

        Earlier ones are computed again.
        """
        hidden = hidden.to(self.weight.dtype)
        if not self.rows and not (compile and len(hidden)):
            return _Logprobs.apply(hidden, self.weight, self.bias, labels, self.scale, self.cap)
        logits = 2 * _CHUNK if compile else _CHUNK // 2  # fused, a chunk's logits are never upcast to fp32
        size = max(1, logits // len(self.weight))
        *early, last = zip(hidden.split(size), labels.split(size))
        fused = compiled(_picked) if compile and len(hidden) else _picked
        parts = [checkpoint(fused, self, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in early]
        return torch.cat([*parts, fused(self, *last)])


class Distribution(NamedTuple):  # a tuple, so that FSDP finds the tensor in a model's output
    """A model's next-token distribution at each target, held as what it is computed from."""

    hidden: Tensor  # [targets, hidden], or with no head the logits themselves
    head: Head | None

    def at(self, targets: Tensor) -> "Distribution":
        """Returns the distribution at only these of the targets."""
        return Distribution(self.hidden[targets], self.head)

    def measure(self, function: Callable[..., Tensor], *others: "Distribution") -> Tensor:
        """`function` takes each distribution's log-probs, [chunk, vocabulary], to [chunk]. Returns [targets].

        One chunk's are alive at a time, and the backward pass computes them again. Heads that are padded to different
        sizes, as within one family, are compared on the rows that all have.
        """
        heads = [each.head for each in (self, *others)]
        vocabulary = self.hidden.shape[1] if self.head is None else len(self.head.weight)

        def of_chunk(*hidden: Tensor) -> Tensor:
            logits = [x if head is None else head.logits(x) for head, x in zip(heads, hidden)]
            return function(*(x[:, : min(x.shape[1] for x in logits)].log_softmax(1) for x in logits))

        size = max(1, _CHUNK // 4 // vocabulary)  # autograd holds several tensors of this size
        chunks = zip(*(each.hidden.split(size) for each in (self, *others)))
        parts = [checkpoint(of_chunk, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]
        return torch.cat(parts)


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """One compiled function for every caller and every length."""
    return torch.compile(function, dynamic=True)


def _picked(head: Head, hidden: Tensor, labels: Tensor) -> Tensor:
    return -F.cross_entropy(head.logits(hidden), labels, reduction="none")


def _softmax(head: Head, hidden: Tensor, labels: Tensor) -> tuple[Any, ...]:
    """The labels' log-probs, then what the gradient needs: exponentials, their sum, and the soft cap's slope."""
    logits = head.logits(hidden)  # [chunk, vocabulary]
    slope = 1 - (logits / (head.cap * head.scale)).square_() if head.cap else None
    logits.sub_(logits.amax(1, keepdim=True))
    picked = logits.gather(1, labels[:, None])
    exps = logits.exp_()
    total = exps.sum(1, keepdim=True)
    return (picked - total.log())[:, 0], exps, total, slope


class _Logprobs(torch.autograd.Function):
    """Without the compiler: one buffer holds a chunk's logits, then their exponentials, then their gradient."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, labels: Tensor, scale: float, cap: Any) -> Tensor:
        size = max(1, _CHUNK // len(weight))
        ctx.chunks = [slice(start, start + size) for start in range(0, len(hidden), size)]
        ctx.scale, ctx.cap, ctx.kept = scale, cap, None
        ctx.save_for_backward(hidden, weight, bias, labels)
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        for chunk in ctx.chunks:
            ctx.kept = None  # free the chunk before
            ctx.kept = _softmax(Head(weight, bias, scale, cap), hidden[chunk], labels[chunk])
            logprobs[chunk] = ctx.kept[0]
        return logprobs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels = ctx.saved_tensors
        head = Head(weight, bias, ctx.scale, ctx.cap)
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for chunk in reversed(ctx.chunks):
            _, exps, total, slope = ctx.kept or _softmax(head, hidden[chunk], labels[chunk])
            # d logprob / d logits = one_hot(label) - softmax
            upstream = grad[chunk, None] * ctx.scale
            grad_logits = exps.mul_(-upstream / total).scatter_add_(1, labels[chunk, None], upstream)
            if slope is not None:
                grad_logits.mul_(slope)
            grad_logits = grad_logits.to(weight.dtype)
            grad_hidden[chunk] = products.linear(grad_logits, weight.T)
            if grad_weight is not None and products.takes_onednn(weight):
                grad_weight += products.linear(hidden[chunk].T, grad_logits.T).T
            elif grad_weight is not None:
                grad_weight.addmm_(grad_logits.T, hidden[chunk])
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0)
            ctx.kept = exps = grad_logits = slope = None
        return grad_hidden, grad_weight, grad_bias, None, None, None
