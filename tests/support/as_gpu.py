"""Stand-ins for what only a GPU has, so that the CUDA branch's own lines run here.

The flash kernel is written out from its documented rule. The graph records operators with their tensors, and replays
them with no Python between, so it freezes what a real one freezes. Neither says anything about speed.
"""

import contextlib
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastpath import attention, decoding
from plumbing.models import probe

aten = torch.ops.aten


def _segments(q, k, q_bounds, k_bounds, max_q, max_k, causal, options):
    """Each segment's queries, its keys, and which of them each query sees. The diagonal is at the bottom right."""
    assert q_bounds.dtype == k_bounds.dtype == torch.int32 and q_bounds[-1] == len(q) and k_bounds[-1] <= len(k)
    left, right = (options.get(f"window_size_{side}", -1) for side in ("left", "right"))
    used = options.get("seqused_k")
    for i in range(len(q_bounds) - 1):
        room = int(k_bounds[i + 1] - k_bounds[i])
        queries, keys = int(q_bounds[i + 1] - q_bounds[i]), room if used is None else int(used[i])
        assert 0 < queries <= max_q and 0 < keys <= min(room, max_k) and (used is None or used.dtype == torch.int32)
        ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
        allowed = (ahead <= (0 if causal else right if right >= 0 else keys)) & (
            -ahead <= (left if left >= 0 else keys)
        )
        yield slice(q_bounds[i], q_bounds[i] + queries), slice(k_bounds[i], k_bounds[i] + keys), allowed


def _weights(q, k, allowed, scale):
    return (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(~allowed, -torch.inf).softmax(2)


def _wide(q, k, v):
    return q.float(), *(x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))


def _forward(q, k, v, q_bounds, k_bounds, max_q, max_k, dropout, causal, debug, scale=None, **options):
    assert q.dtype == k.dtype == v.dtype and q.shape[2] == k.shape[2] == v.shape[2]
    out, scale, (q, k, v) = torch.empty_like(q), scale or q.shape[2] ** -0.5, _wide(q, k, v)
    for rows, keys, allowed in _segments(q, k, q_bounds, k_bounds, max_q, max_k, causal, options):
        out[rows] = torch.einsum("hqk,khd->qhd", _weights(q[rows], k[keys], allowed, scale), v[keys])
    return out, torch.zeros(q.shape[1], len(q)), torch.empty(0), torch.empty(0), torch.empty(0)


def _backward(grad, q, k, v, out, lse, q_bounds, k_bounds, max_q, max_k, dropout, causal, *_, scale=None, **options):
    narrow, grad, scale, (q, k, v) = (q, k, v), grad.float(), scale or q.shape[2] ** -0.5, _wide(q, k, v)
    grads = [torch.zeros_like(x) for x in (q, k, v)]
    for rows, keys, allowed in _segments(q, k, q_bounds, k_bounds, max_q, max_k, causal, options):
        weights = _weights(q[rows], k[keys], allowed, scale)
        by_weight = torch.einsum("qhd,khd->hqk", grad[rows], v[keys])
        by_score = weights * (by_weight - (weights * by_weight).sum(2, keepdim=True)) * scale
        grads[0][rows] = torch.einsum("hqk,khd->qhd", by_score, k[keys])
        grads[1][keys] = torch.einsum("hqk,qhd->khd", by_score, q[rows])
        grads[2][keys] = torch.einsum("hqk,qhd->khd", weights, grad[rows])
    return tuple(g.unflatten(1, (x.shape[1], -1)).sum(2).to(x.dtype) for g, x in zip(grads, narrow))


_KERNELS = torch.library.Library("aten", "IMPL")
_KERNELS.impl("_flash_attention_forward", _forward, "CPU")
_KERNELS.impl("_flash_attention_backward", _backward, "CPU")


class Graph(TorchDispatchMode):
    replays = 0

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.calls, self.overwritten = [], []
        self.__enter__()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal):
            raise RuntimeError("called a synchronizing CUDA operation")
        if func._schema.is_mutable:
            self.overwritten.append((args[0], args[0].clone()))
        result = func(*args, **kwargs or {})
        if not func.is_view:
            self.calls.append((func, args, kwargs or {}, result))
        return result

    def capture_end(self):
        self.__exit__(None, None, None)
        for tensor, before in reversed(self.overwritten):  # a real recording runs nothing
            tensor.copy_(before)

    def replay(self):
        Graph.replays += 1
        for func, args, kwargs, result in self.calls:
            for place, value in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs))):
                if isinstance(place, torch.Tensor) and place.data_ptr() != value.data_ptr():
                    place.copy_(value)

    def pool(self):
        return None


@contextlib.contextmanager
def as_gpu(graphs=True):
    """Unlike the real kernel, the stand-in also takes fp32, in which a test can be exact."""
    obstacle = probe._varlen_obstacle
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(probe, "_has_varlen", lambda _: True)
        patch.setattr(
            probe, "_varlen_obstacle", lambda lm: obstacle(lm) if attention.own_kernel(lm) != "sdpa" else None
        )
        patch.setattr(decoding, "has_graphs", lambda _: graphs)
        patch.setattr(decoding, "steps_between_checks", lambda _: 8)
        patch.setattr(decoding, "_side_stream", mock.Mock)
        patch.setattr(torch.cuda, "CUDAGraph", Graph)
        patch.setattr(torch.cuda, "stream", contextlib.nullcontext)
        for name in ("current_stream", "get_sync_debug_mode", "set_sync_debug_mode"):
            patch.setattr(torch.cuda, name, mock.Mock())
        yield
