"""An export is the trained model, in the library that loads it."""

import math

import numpy as np
import pytest
import torch
import transformers
from helpers import CHATML, EOS, load_classifier, load_lm, make_model, make_pairs, metrics, read_rows, run, write_rows


@pytest.mark.parametrize("lora_rank", [0, 8])
@pytest.mark.parametrize("template", [None, CHATML], ids=["plain", "chatml"])
def test_plain_generate_on_the_export_stops_at_the_terminator(template, lora_rank, flags, tmp_path):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "yes"}]
    (tmp_path / "t.jinja").write_text(CHATML)
    changes = dict(data=write_rows(tmp_path / "d.jsonl", [{"messages": chat}]), eval_data=None, max_steps=50, lr=1e-2)
    changes |= dict(chat_template=template and tmp_path / "t.jinja")
    changes |= dict(model=make_model(tmp_path / "base", "gpt2", generation=dict(eos_token_id=EOS)))
    out = run("sft", **flags("sft", tmp_path / "out", lora_rank=lora_rank, **changes))
    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "model")
    inputs = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_tensors="pt")
    reply = load_lm(out / "model").generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(reply) == ("yes<|im_end|>" if template else " yes<eos>")


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("template", [None, CHATML], ids=["plain", "chatml"])
@pytest.mark.quick_cases(0, 3)
def test_a_reward_model_scores_the_same_in_training_in_transformers_and_in_ppo(
    template, lora_rank, flags, llama, overlap, tmp_path
):
    def chat(row, name):
        return [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[name]}]

    def own_scores(model, chats):
        texts = tokenizer.apply_chat_template(chats, tokenize=False)
        return model(**tokenizer(texts, padding=True, add_special_tokens=False, return_tensors="pt")).logits[:, 0]

    rows = make_pairs(5)
    data = write_rows(
        tmp_path / "d.jsonl", [{name: chat(row, name) for name in ("chosen", "rejected")} for row in rows]
    )
    (tmp_path / "t.jinja").write_text(CHATML)
    shared = dict(model=llama, data=data, eval_data=data, chat_template=template and tmp_path / "t.jinja")
    out = run("reward", **flags("reward", tmp_path / "rm", lora_rank=lora_rank, lr=1e-2, **shared))
    model, tokenizer = load_classifier(out / "model"), transformers.AutoTokenizer.from_pretrained(out / "model")
    means = [own_scores(model, [chat(row, name) for row in rows]).mean().item() for name in ("chosen", "rejected")]
    assert means == pytest.approx([metrics(out)[-1][f"eval/{name}_score"] for name in ("chosen", "rejected")], abs=1e-5)
    assert abs(means[0] - means[1]) > 0.01 and model.config.score_mean == pytest.approx(np.mean(means), abs=1e-5)
    for folder in ["model", "adapter"][: 1 + bool(lora_rank)]:
        ppo = run("ppo", **flags("ppo", tmp_path / folder, reward=out / folder, critic="separate", **shared))
        samples = read_rows(ppo / "samples.jsonl")
        chats = [[*row["prompt"], {"role": "assistant", "content": row["completion"]}] for row in samples]
        assert [row["score"] for row in samples] == pytest.approx(own_scores(model, chats).tolist(), abs=1e-5)


@pytest.mark.parametrize("family", ["granite", "llama4_text"])
def test_a_family_without_a_classifier_class_still_gives_a_reward_model(family, flags, tmp_path):
    out = run("reward", **flags("reward", tmp_path / "rm", model=make_model(tmp_path / "start", family)))
    again = run("reward", **flags("reward", tmp_path / "again", model=out / "model", max_steps=0))
    assert metrics(again)[0]["eval/loss"] == pytest.approx(metrics(out)[-1]["eval/loss"], abs=1e-6)
    assert metrics(again)[0]["eval/chosen_score"] == pytest.approx(metrics(out)[-1]["eval/chosen_score"], abs=1e-6)
    assert abs(metrics(again)[0]["eval/chosen_score"]) > 1e-4


def test_an_adapter_as_the_start_is_the_reference_and_the_new_adapter_loads_with_peft(flags, tmp_path):
    peft = pytest.importorskip("peft")
    first = run("sft", **flags("sft", tmp_path / "sft", lora_rank=4, lr=1e-2))
    from_adapter = run("dpo", **flags("dpo", tmp_path / "a", model=first / "adapter", lora_rank=2))
    from_merged = run("dpo", **flags("dpo", tmp_path / "b", model=first / "model", lora_rank=2))
    assert metrics(from_adapter)[1]["loss"] == pytest.approx(math.log(2))
    torch.testing.assert_close(metrics(from_adapter), metrics(from_merged), atol=1e-4, rtol=1e-4)
    ids = torch.arange(9)[None]
    for out in (first, from_adapter):
        with_peft = peft.AutoPeftModelForCausalLM.from_pretrained(out / "adapter")
        torch.testing.assert_close(with_peft(ids).logits, load_lm(out / "model")(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox"])
@pytest.mark.quick_cases(0, 3)
def test_an_export_from_two_ranks_is_the_trained_model(family, lora_rank, flags, two_ranks, tmp_path):
    start = make_model(tmp_path / "start", family)
    out = two_ranks.run("sft", **flags("sft", tmp_path / "out", model=start, lora_rank=lora_rank, lr=1e-2))
    lm, report = transformers.AutoModelForCausalLM.from_pretrained(out / "model", output_loading_info=True)
    assert not any(report.values())
    assert lm.config.architectures == [type(load_lm(start)).__name__]
    assert (lm.get_input_embeddings().weight is lm.get_output_embeddings().weight) == (family == "gpt2")
    again = run("sft", **flags("sft", tmp_path / "again", model=out / "model", max_steps=0))
    assert metrics(again) == [{"step": 0, "eval/loss": pytest.approx(metrics(out)[-1]["eval/loss"], abs=1e-5)}]
