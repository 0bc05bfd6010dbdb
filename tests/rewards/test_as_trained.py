"""One episode is read alike in training, in scoring, in the pairs that it makes, and in the library that loads it."""

import json
import shutil

import pytest
import torch
import transformers
from data_fixtures import CHATML, REASONING, TOOLS, chat, load, load_demonstrations, load_pairs, load_tokenizer, targets
from data_fixtures import make_tokenizer as chat_tokenizer
from helpers import EOS, load_classifier, load_lm, make_model, make_tokenizer, metrics, read_rows, run, write_rows
from own_code import STOP, load_rewards, total_scores, write

from plumbing import models
from plumbing.console import UserError

SCHEMA = {"name": "stock", "parameters": {"type": "object", "properties": {}}}
TOOL = {"type": "function", "function": SCHEMA}
PAIR = {"prompt": chat("Nails?"), "chosen": "I will look.", "rejected": "No."}


@pytest.fixture(scope="module")
def trained(flags, llama, overlap, tmp_path_factory):
    """A reward run with an adapter, whose template writes tools and an argument."""
    folder = tmp_path_factory.mktemp("trained")
    (folder / "t.jinja").write_text("{{ mood }}" + TOOLS)
    rows = write_rows(folder / "d.jsonl", [PAIR | {"tools": [TOOL], "chat_template_kwargs": {"mood": "calm"}}])
    given = dict(model=llama, data=rows, eval_data=rows, chat_template=folder / "t.jinja", lora_rank=2, lr=1e-2)
    return run("reward", **flags("reward", folder / "out", **given))


def score(reward, record, inputs=()):
    loaded = load_rewards([str(reward)], [], inputs)
    return total_scores(loaded, [record], [PAIR["chosen"]])[0]


@pytest.mark.parametrize(
    "tools", [{"tools": [TOOL]}, {"Tools": json.dumps([SCHEMA])}, {"functions": [SCHEMA]}], ids=str
)
def test_a_sample_is_scored_with_its_rows_tools_and_template_arguments(tools, trained):
    wanted, record = metrics(trained)[-1]["eval/chosen_score"], PAIR | {"chat_template_kwargs": {"mood": "calm"}}
    assert score(trained / "model", record | tools) == pytest.approx(wanted, abs=1e-5)
    assert all(abs(score(trained / "model", less) - wanted) > 1e-4 for less in (record, PAIR | tools))


def test_a_foreign_classifiers_template_gets_them_too(trained, tmp_path):
    lm, tokenizer = load_classifier(trained / "model"), transformers.AutoTokenizer.from_pretrained(trained / "model")
    del lm.config.score_mean
    for part in (lm, tokenizer):
        part.save_pretrained(tmp_path)
    record = PAIR | {"tools": [TOOL], "chat_template_kwargs": {"mood": "calm"}}
    assert score(tmp_path, record) == pytest.approx(metrics(trained)[-1]["eval/chosen_score"], abs=1e-5)


@pytest.mark.parametrize(
    ("inputs", "before"), [("completion", "<eos>"), ("joined", "Nails?\n\n"), ("pair", "Nails?\n\n")]
)
def test_reward_inputs_holds_for_our_own_models(inputs, before, trained):
    ids = torch.tensor([[*make_tokenizer().encode(before + PAIR["chosen"]), EOS]])
    wanted = load_classifier(trained / "model")(ids).logits.item()
    assert score(trained / "model", PAIR, [inputs]) == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize("has_spare_token", [False, True])
def test_a_reward_adapter_scores_in_peft_as_it_was_trained(has_spare_token, flags, overlap, tmp_path, capsys):
    """The base pads with its terminator, as SmolLM2 does."""
    peft, base = pytest.importorskip("peft"), make_model(tmp_path / "base", pad_token_id=EOS, vocab_size=258)
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<spare>"] * has_spare_token, special_tokens=True)
    tokenizer.save_pretrained(base)
    rows = write_rows(tmp_path / "d.jsonl", [PAIR])
    out = run(
        "reward", **flags("reward", tmp_path / "out", model=base, data=rows, eval_data=rows, lora_rank=2, lr=1e-2)
    )
    lm = peft.AutoPeftModelForSequenceClassification.from_pretrained(out / "adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "adapter")
    chats = [chat("Nails?", PAIR[side]) for side in ("chosen", "rejected")[: 1 + has_spare_token]]
    inputs = tokenizer.apply_chat_template(chats, padding=has_spare_token, return_tensors="pt")
    wanted = [metrics(out)[-1][f"eval/{side}_score"] for side in ("chosen", "rejected")]
    assert lm(**inputs).logits[:, 0].tolist() == pytest.approx(wanted[: len(chats)], abs=1e-5)
    run("ppo", **flags("ppo", tmp_path / "ppo", model=base, reward=out / "adapter", prompt_format="raw", max_steps=0))
    assert "shares the policy's base" in capsys.readouterr().out


def saved_adapter(folder, base, **options):
    peft = pytest.importorskip("peft")
    wrapped = peft.get_peft_model(load_lm(base), peft.LoraConfig(r=2, task_type="CAUSAL_LM", **options))
    for name, weight in wrapped.named_parameters():
        weight.data += 0.3 * torch.randn_like(weight) * (weight.requires_grad and "base_layer" not in name)
    wrapped.save_pretrained(folder)
    return peft.PeftModel.from_pretrained(load_lm(base), folder)


@pytest.mark.parametrize(
    "options",
    [
        dict(target_modules=["q_proj", "lm_head"]),
        dict(target_modules=["embed_tokens"]),
        dict(target_modules=["embed_tokens", "lm_head"]),
        dict(modules_to_save=["lm_head"]),
        dict(modules_to_save=["embed_tokens"]),
        dict(trainable_token_indices=[1, 2]),
        dict(init_lora_weights="pissa"),
        dict(init_lora_weights="olora"),
        dict(use_dora=True),
        dict(use_rslora=True),
    ],
    ids=str,
)
def test_an_adapter_on_tied_weights_loads_and_exports_as_peft_computes_it(options, flags, llama, tmp_path):
    ids = torch.arange(9)[None]
    wanted = saved_adapter(tmp_path / "adapter", llama, **options)(ids).logits
    out = run("sft", **flags("sft", tmp_path / "out", model=tmp_path / "adapter", max_steps=1, lr=0))
    for lm in (models.load_pretrained(str(tmp_path / "adapter"), False, torch.float32)[0], load_lm(out / "model")):
        torch.testing.assert_close(lm(ids).logits, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "words"),
    [(dict(alora_invocation_tokens=[3, 4]), "aLoRA"), (dict(init_lora_weights="pissa_niter_2"), "cannot repeat")],
)
def test_an_adapter_that_cannot_be_merged_is_refused(options, words, llama, tmp_path):
    saved_adapter(tmp_path, llama, **options)
    with pytest.raises(UserError, match=words):
        models.load_pretrained(str(tmp_path), False, torch.float32)


def test_a_tokenizer_that_loses_text_is_refused(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.backend_tokenizer.decoder = None  # as when a class's own pipeline replaces that of tokenizer.json
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="its tokenizer turns .* into .*tokenizer_class"):
        load_tokenizer(str(tmp_path))


@pytest.mark.parametrize("is_chat", [False, True])
@pytest.mark.parametrize("loader", [load_pairs, load_demonstrations])
def test_a_tools_text_in_sampled_pairs_is_no_target(loader, is_chat, llama, tmp_path):
    code = "def tool(): return '[tool]'\ndef score(completion_ids): return list(map(sum, completion_ids))"
    file, rows = write(tmp_path, code), [{"question" if is_chat else "prompt": f"Q{i}"} for i in range(4)]
    given = dict(
        environment=f"{file}:tool", reward=f"{file}:score", stop=STOP, max_turns=9, max_new_tokens=200, samples=6
    )
    out = run("sample", model=llama, data=write_rows(tmp_path / "d.jsonl", rows), out=tmp_path / "out", **given)
    pairs, tokenizer = read_rows(out / "pairs.jsonl"), load_tokenizer(llama)
    examples = load(loader, tmp_path, pairs, tokenizer)
    sides = [(examples[i], side) for i in range(len(pairs)) for side in range(len(examples[i].continuations))]
    untrained = [tokenizer.decode(e.continuations[side][~e.targets[side]].tolist()) for e, side in sides]
    assert sum(text.count("[tool]") for text in untrained) > 3
    assert not [text for e, side in sides for text in targets(tokenizer, e, side) if "[tool]" in text]
    assert is_chat or {text.replace("[tool]", "") for text in untrained} == {""}


def test_a_gap_stays_with_its_message_when_the_sides_share_that(tmp_path):
    tokenizer, sides = chat_tokenizer(), {side: chat("Q", "2=4.", "And?", side)[1:] for side in ("chosen", "rejected")}
    row = {"prompt": chat("Q"), "chosen_gaps": [[0, 2, 3], [2, 1, 2]]} | sides
    example = load(load_demonstrations, tmp_path, [row], tokenizer)[0]
    assert targets(tokenizer, example) == ["2=", ".<|im_end|>", "c", "osen<|im_end|>"]


@pytest.mark.parametrize("gap", [[3, 0, 1], [0, 0, 99], [0, 0, float("inf")], [0, 1], None])
def test_gaps_that_do_not_fit_their_answer_are_refused(gap, tmp_path):
    with pytest.raises(UserError, match="chosen_gaps"):
        load(load_pairs, tmp_path, [PAIR | {"chosen_gaps": [[0, 0, 1], gap]}], chat_tokenizer())


@pytest.mark.parametrize(
    ("is_ours", "inputs"), [(True, "auto"), (False, "joined"), (False, "pair"), (False, "completion")]
)
def test_an_answer_that_a_model_cannot_read_whole_has_no_score(is_ours, inputs, tmp_path):
    extra = {"score_mean": 0.0} if is_ours else {}
    model = make_model(tmp_path / "m", "gpt2", classifier=True, num_labels=1, pad_token_id=255, n_positions=32, **extra)
    load_tokenizer(model).save_pretrained(model)
    one = write(tmp_path, "def one(completions): return [1] * len(completions)")
    loaded = load_rewards([model, f"{one}:one"], [], [inputs, "auto"])

    def scores(prompt, *answers):
        rows = [{"prompt": prompt}] * len(answers)
        return total_scores(loaded, rows, answers)

    assert scores("Q", "x" * 40, "short", "y" * 40) == [None, pytest.approx(scores("Q", "short")[0], abs=1e-5), None]
    assert scores("Q", "x" * 40) == [None] and (scores("Q" * 99, "short") == [None]) == (inputs != "completion")


def test_an_episode_that_its_template_cannot_show_whole_has_no_score(tmp_path, capsys):
    model = make_model(tmp_path / "m", classifier=True, num_labels=1, pad_token_id=255, score_mean=0.0)
    (tmp_path / "m/chat_template.jinja").write_text(CHATML.replace("m.content", "m.content.split('|')[0]"))
    loaded = load_rewards([model], [], [])
    kept, lost = total_scores(loaded, [{"prompt": chat("Q")}] * 2, ["kept", "kept|lost"])
    assert kept is not None and lost is None and "leaves out an assistant's text" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("by_trl", "inputs"), [(True, "auto"), (True, "joined"), (False, "auto"), (False, "joined-eos")]
)
def test_raw_text_ends_in_eos_for_a_model_that_was_trained_so(by_trl, inputs, judge, tmp_path):
    model = shutil.copytree(judge, tmp_path / "model")
    if by_trl:  # as RewardTrainer.save_model does
        torch.save(pytest.importorskip("trl").RewardConfig(tmp_path, bf16=False), model / "training_args.bin")
    has_eos = (by_trl, inputs) in ((True, "auto"), (False, "joined-eos"))
    ids = torch.tensor([make_tokenizer().encode("Q" + PAIR["chosen"]) + [EOS] * has_eos])
    assert score(model, {"prompt": "Q"}, [inputs]) == pytest.approx(load_classifier(judge)(ids).logits.item(), abs=1e-5)


@pytest.mark.parametrize("family", ["llama", "bloom"], ids=["packed", "padded"])
def test_a_side_of_several_sequences_sums_them_for_dpo_and_ends_with_its_last_for_a_reward(family, flags, tmp_path):
    model, template = (
        make_model(tmp_path / "m", family),
        REASONING.replace("<|im_start|>", "").replace("<|im_end|>", "<eos>"),
    )
    (tmp_path / "m/chat_template.jinja").write_text(template)
    sides = {
        "chosen": chat("Q", "<think>a</think>A", "R", "B"),
        "rejected": chat("Q", "C", "S", "<think>d</think>D", "T", "E"),
    }
    given = dict(
        model=model,
        data=write_rows(tmp_path / "a.jsonl", [PAIR]),
        eval_data=write_rows(tmp_path / "b.jsonl", [sides]),
        max_steps=0,
    )
    outs = {script: run(script, **flags(script, tmp_path / script, **given)) for script in ("dpo", "reward")}
    tokenizer, lm, found = load_tokenizer(model), load_lm(model), metrics(outs["dpo"])[0] | metrics(outs["reward"])[0]
    for side, messages in sides.items():
        total = 0
        for turn in range(1, len(messages), 2):
            prompt = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"]
            ids = torch.tensor([[*prompt, *tokenizer.encode(messages[turn]["content"]), EOS]])
            total += lm(ids).logits[0, :-1].log_softmax(1).gather(1, ids[:, 1:].T)[len(prompt) - 1 :].sum().item()
        assert found[f"eval/{side}_logprob"] == pytest.approx(total, abs=1e-3)
        last = load_classifier(outs["reward"] / "model")(ids).logits.item()
        assert found[f"eval/{side}_score"] == pytest.approx(last, abs=1e-4)
