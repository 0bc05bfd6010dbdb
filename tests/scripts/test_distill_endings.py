"""A student whose end token is not its teacher's goes on ending its answers."""

import pytest
import torch
import transformers
from helpers import EOS, load_lm, make_model, make_tokenizer, metrics, run, write_rows

TURN_END = 257


def model_that_ends_on(token, folder):
    """Whatever it reads, it ends with a chance of a half. The other end token is as unlikely as can be."""
    make_model(folder, "phi", vocab_size=258, num_hidden_layers=1, generation={"eos_token_id": token})
    lm = load_lm(folder)
    with torch.no_grad():
        lm.lm_head.weight.zero_()
        lm.lm_head.bias.zero_()
        lm.lm_head.bias[[EOS, TURN_END]] = -10
        lm.lm_head.bias[token] = torch.tensor(256.0).log()
    lm.save_pretrained(folder)
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<|im_end|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("estimator", ["full", "k1"])
def test_to_end_is_one_event_whichever_token_says_so(estimator, ranks, two_ranks, tmp_path):
    """The two differ only in their end tokens, so there is nothing to learn."""
    flags = dict(model=model_that_ends_on(EOS, tmp_path / "base"), out=tmp_path / "out", kl_estimator=estimator)
    flags |= dict(teacher=model_that_ends_on(TURN_END, tmp_path / "instruct"), eval_fraction=0)
    flags |= dict(data=write_rows(tmp_path / "d.jsonl", [{"prompt": "Q"}]), batch_size=32, max_new_tokens=8)
    out = (run if ranks == 1 else two_ranks.run)("distill", max_steps=8, lr=0.03, **flags)
    lines = metrics(out)[1:]
    assert lines[0]["loss"] == pytest.approx(0, abs=1e-5) and min(line["eos_rate"] for line in lines) > 0.8
    assert set(transformers.GenerationConfig.from_pretrained(out / "model").eos_token_id) == {EOS, TURN_END}
