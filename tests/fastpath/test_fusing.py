"""The fused norm and the shorter rotation, beside transformers' own."""

import numpy as np
import pytest
import torch
from exactness import assert_matches_own_forward, assert_samples_are_own, load
from gpus import on_exact_gpu, warnings_in
from helpers import load_lm, make_model

import common
from fastpath import fusing
from plumbing import launch

# For each family, whether its norms are fused, and whether its rotations are.
FUSED = {
    "qwen3": (True, True),
    "gemma3_text": (True, True),  # a weight of 0 is a scale of 1
    "qwen3_5_text": (True, True),  # only a part of each head rotates, and its gated norm is left alone
    "gpt_neox": (False, True),
    "cohere": (False, False),  # it rotates neighbouring features, and its norm subtracts the mean
    "gpt_oss": (True, False),
}


def with_uneven_norms(folder, family):
    """A new model's norms all scale by 1, which would hide a weight that is ignored."""
    lm = load_lm(make_model(folder, family))
    for name, weight in lm.named_parameters():
        if "norm" in name:
            weight.data += 0.3 * torch.randn_like(weight)
    lm.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("family", FUSED)
@pytest.mark.quick_cases(0)
def test_gradients_and_samples_are_the_models_own(family, tmp_path):
    folder = with_uneven_norms(tmp_path, family)
    with on_exact_gpu():
        policy = load(folder)
        assert policy.paths.fused_norms and policy.paths.fused_rotations
        swapped = [type(module).__name__ for module in policy.lm.modules() if "forward" in vars(module)]
        assert (any("Norm" in name for name in swapped), any("Attention" in name for name in swapped)) == FUSED[family]
        assert_matches_own_forward(policy, load_lm(folder))
        assert_samples_are_own(policy, load_lm(folder))


def test_the_rotations_gradient_is_right_for_any_cos_and_sin():
    x, cos, sin = torch.randn(3, 2, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    assert torch.autograd.gradcheck(lambda x: fusing._Rotation.apply(x, cos, sin), x.requires_grad_())


@pytest.mark.parametrize("swap", ["norms", "rotations"])
@pytest.mark.quick_cases(1)
def test_a_swap_that_is_wrong_on_the_device_is_left_off(swap, tmp_path, monkeypatch, capsys):
    owner, name = (torch.nn.functional, "rms_norm") if swap == "norms" else (fusing, "_rotated")
    right = getattr(owner, name)
    monkeypatch.setattr(
        owner, name, lambda x, *rest, **options: right(x * (1 - 2 * x.is_cuda), *rest, **options).add(x.is_cuda)
    )
    folder = with_uneven_norms(tmp_path, "qwen3")
    with on_exact_gpu():
        policy = load(folder)
        assert (policy.paths.fused_norms, policy.paths.fused_rotations) == (swap != "norms", swap != "rotations")
        assert_matches_own_forward(policy, load_lm(folder))
    (warning,) = warnings_in(capsys.readouterr().out)
    assert ("no fused RMSNorm" if swap == "norms" else "no fused rotary embedding") in warning


def test_a_call_with_no_layout_is_still_the_models_own_forward(tmp_path, monkeypatch):
    with on_exact_gpu():
        policy = load(make_model(tmp_path, "qwen3", num_hidden_layers=1))
        monkeypatch.delattr(torch.nn.functional, "rms_norm")
        monkeypatch.delattr(fusing, "_rotated")
        assert policy.lm(common.to_device(np.arange(3)[None], launch.device())).logits.isfinite().all()
