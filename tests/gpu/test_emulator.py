"""The emulated GPU refuses what a real one would, or the tests that run on it would prove nothing."""

import pytest
import torch
from emulated_gpu import emulated
from torch.nn.attention.varlen import varlen_attn


@pytest.fixture
def gpu():
    with emulated(capability=(9, 0), gib=1 / 1024) as state:
        yield state


def test_it_leaves_nothing_behind():
    with emulated():
        assert torch.ones(2, device="cuda").is_cuda and torch.cuda.is_available()
    assert not torch.cuda.is_available() and not torch.ones(2).is_cuda


def test_host_and_device_do_not_mix(gpu):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        torch.ones(2, device="cuda").numpy()


def test_it_counts_waits_and_bytes(gpu):
    x = torch.ones(2**17, device="cuda")
    x.sum().item(), x[:4].nonzero(), x[:4][x[:4] > 0], x.cpu(), x.to("cpu", non_blocking=True)
    assert gpu.syncs.total() == 4
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(2**18, device="cuda")


def test_a_graph_freezes_numbers_and_addresses_and_takes_no_host_read(gpu):
    x, factor, graph = torch.ones(2, device="cuda"), 2, torch.cuda.CUDAGraph()
    graph.capture_begin()
    y = x * factor
    graph.capture_end()
    x.fill_(5)
    graph.replay()
    assert y.tolist() == [10, 10]
    del x
    with pytest.raises(RuntimeError, match="freed after the capture"):
        graph.replay()
    torch.cuda.CUDAGraph().capture_begin()
    with pytest.raises(RuntimeError, match="capturing"):
        y.sum().item()


@pytest.mark.parametrize(
    ("card", "dtype", "size", "longest", "words"),
    [
        ((7, 5), torch.float16, 8, 3, "Ampere"),
        ((9, 0), torch.float32, 8, 3, "fp16 and bf16"),
        ((9, 0), torch.bfloat16, 12, 3, "multiple of 8"),
        ((9, 0), torch.bfloat16, 8, 2, "max_q is 2"),
    ],
)
def test_the_flash_kernel_refuses(card, dtype, size, longest, words):
    with emulated(capability=card), pytest.raises(RuntimeError, match=words):
        x, bounds = torch.ones(3, 1, size, dtype=dtype, device="cuda"), torch.tensor([0, 3], device="cuda").int()
        varlen_attn(x, x, x, bounds, bounds, longest, longest)
