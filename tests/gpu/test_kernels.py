"""Our attention kernels beside the formula, on a real GPU if there is one."""

import numpy as np
import pytest
import torch

import common
from fastpath.attention import Layer
from fastpath.segments import Segments
from plumbing import launch


def errors(kernel, window):
    """On sharp random scores. A tiny model's own are too flat to show a scale that is 10% off."""
    device, count, layer = launch.device(), 24, Layer(kernel, 0.2, window)
    dtype, generator = torch.bfloat16 if kernel == "varlen" else torch.float32, torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(count, heads, 64, generator=generator).to(device, dtype) for heads in (4, 2, 2))
    behind = (places := torch.arange(count, device=device))[:, None] - places
    allowed = (behind >= 0) & (behind < (window or count))
    keys, values = (x.float().repeat_interleave(2, 1) for x in (k, v))
    weights = (torch.einsum("qhd,khd->hqk", q.float(), keys) * 0.2).where(allowed, -torch.inf).softmax(2)
    exact = torch.einsum("hqk,khd->qhd", weights, values)
    if kernel == "varlen":
        bounds = tuple(common.to_device(np.array(x, np.int32), device) for x in ([0, 1], [0, count], [count]))
        step = layer.varlen_step(q[-1:], k, v, bounds, count)
    else:
        step = layer.dense(q[None, -1:], k[None], v[None], allowed[None, -1:])[0]
    both = Segments([[count]], device).attend(layer, q, k, v), step
    return [float((ours - exact[-len(ours) :]).norm() / exact[-len(ours) :].norm()) for ours in both]


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("kernel", ["varlen", "sdpa"])
def test_the_kernels_of_training_and_of_decoding_are_the_formula(kernel, window, gpus):
    if kernel == "varlen" and gpus.capability() < (8, 0):
        pytest.skip("flash attention needs an A100 or later")
    assert max(gpus.call(1, errors, kernel, window)) < (0.01 if kernel == "varlen" else 1e-3)
