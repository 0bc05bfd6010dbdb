"""Every kind of reward, and what each logs."""

import numpy as np
import pytest
import transformers
from helpers import (
    FAMILIES,
    LIGHT,
    assert_same_run,
    load_classifier,
    make_pairs,
    metrics,
    read_rows,
    run,
    write_rows,
)
from own_code import function, load_rewards, total_scores
from page import Page
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from plumbing.console import UserError


def test_functions_are_called_as_trl_calls_them_and_are_weighted(overlap, flags, tmp_path):
    rows = [{"prompt": [{"role": "user", "content": f"q{i}"}], "answer": i} for i in range(3)]
    data = write_rows(tmp_path / "d.jsonl", rows)
    check = "assert completions[0][0]['role'] == 'assistant' and type(completion_ids[0][0]) is int\n    "
    first = function(
        tmp_path,
        check + "return [10 * a + int(p[-1]['content'][1]) for a, p in zip(answer, prompts)]",
        "*, prompts, completions, completion_ids, answer, **kwargs",
    )
    second = function(tmp_path, "return [None if a else 4 for a in answer]", "answer", prefix="async ")
    changes = dict(data=data, eval_data=data, reward=[first, second], reward_weights=[2, 0.5], batch_size=3)
    out = run("ppo", **flags("ppo", tmp_path / "out", **changes))
    assert [row["score"] for row in read_rows(out / "samples.jsonl")] == [2, 22, 44] * 2
    assert (metrics(out)[1]["score/1"], metrics(out)[1]["score/2"]) == pytest.approx((11, 4))


@pytest.mark.parametrize("fault", ["[float('nan')] * len(completions)", "[1.0]", "1 / 0", "__import__('sys').exit()"])
def test_a_bad_reward_on_one_rank_stops_all_before_the_update(fault, flags, two_ranks, tmp_path):
    broken = "os.environ['RANK'] == '1' and kwargs['trainer_state'].global_step == 1"
    reward = function(tmp_path, f"return {fault} if {broken} else [0.5] * len(completions)")
    errors = two_ranks.call(run, "ppo", **flags("ppo", tmp_path / "out", reward=reward, **LIGHT))
    assert all(isinstance(error, UserError) for error in errors) and str(errors[0]) == str(errors[1])
    assert "step 2" in str(errors[0]) and any(row["prompt"] in str(errors[0]) for row in make_pairs(7))
    assert [path.name for path in (tmp_path / "out/checkpoints").iterdir()] == ["step-1"]


def make_encoder(folder, family, token_types, kind=transformers.AutoModelForSequenceClassification):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcdefg"]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    special = [("[CLS]", 2), ("[SEP]", 3)]
    backend.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", special)
    names = ["input_ids", "attention_mask"] + ["token_type_ids"] * token_types
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="[PAD]", model_input_names=names
    )
    tokenizer.save_pretrained(folder)
    sizes = dict(vocab_size=11, max_position_embeddings=16, initializer_range=0.3, type_vocab_size=2, pad_token_id=0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES["gpt_neox"], **sizes, id2label={0: "BAD", 1: "GOOD"})
    kind.from_config(config).save_pretrained(folder)
    return str(folder), tokenizer


@pytest.mark.parametrize("input", ["auto", "pair", "completion"])
@pytest.mark.parametrize(("family", "token_types"), [("bert", True), ("deberta-v2", False), ("roberta", False)])
def test_a_classifier_reads_text_under_its_own_tokenizer_and_limit(family, token_types, input, tmp_path):
    folder, tokenizer = make_encoder(tmp_path, family, token_types)
    prompts, completions = ["ab", "abcdefg" * 4, "c"], ["cd", "gg", ""]
    loaded = load_rewards([f"{folder}:good"], [], [input])
    scores = total_scores(loaded, [{"prompt": prompt} for prompt in prompts], completions)
    for prompt, completion, score in zip(prompts, completions, scores):
        texts = {"auto": [[prompt + completion]], "pair": [[prompt], [completion]], "completion": [[completion]]}[input]
        inputs = tokenizer(*texts, return_tensors="pt")
        if inputs["input_ids"].numel() > (14 if family == "roberta" else 16):
            assert score is None and input != "completion"
        else:
            assert score == pytest.approx(load_classifier(folder)(**inputs).logits.softmax(1)[0, 1].item(), abs=1e-5)


def test_a_sharded_encoder_reward_with_a_separate_critic_equals_one_process(flags, two_ranks, tmp_path):
    changes = dict(reward=make_encoder(tmp_path / "bert", "bert", True)[0] + ":1", critic="separate")
    one = run("ppo", **flags("ppo", tmp_path / "one", **changes))
    assert_same_run(one, two_ranks.run("ppo", **flags("ppo", tmp_path / "two", **changes)))


def test_rewards_that_cannot_work_are_refused(llama, tmp_path):
    reasons = {
        make_encoder(tmp_path / "a", "bert", True)[0]: "It has: BAD, GOOD",
        make_encoder(tmp_path / "b", "bert", True, transformers.AutoModel)[0] + ":1": "no trained classifier",
        llama: "no trained score.weight",
        "absent.py:score": "there is no file",
        function(tmp_path, "pass") + "s": "no function called scores",
        "some.py": "name the function",
    }
    for spec, reason in reasons.items():
        with pytest.raises(UserError, match=reason):
            load_rewards([spec], [], [])


REWARDS = """
import numpy as np

def long(completion_ids, log_metric, log_extra):
    lengths = np.array([len(ids) for ids in completion_ids])
    log_metric("length", lengths.mean())
    log_extra("twice", 2 * lengths)
    log_extra("score", ["mine"] * len(lengths))
    return lengths / 10

def odd(completion_ids):
    return [1.0 if ids[0] % 2 else None for ids in completion_ids]

def short_column(completions, log_extra):
    log_extra("few", [])

def wordy_metric(completions, log_metric):
    log_metric("mood", "good")
"""


@pytest.mark.parametrize("script", ["ppo", "grpo"])
def test_samples_and_evaluation_show_each_reward_and_what_it_logged(script, flags, two_ranks, tmp_path):
    (tmp_path / "my.py").write_text(REWARDS)
    changes = dict(reward=[f"{tmp_path}/my.py:{name}" for name in ("long", "odd")], reward_weights=[1, 3], max_steps=1)
    changes |= dict(
        kl_coef=0.05, eval_data=write_rows(tmp_path / "eval.jsonl", make_pairs(7, seed=2))
    )  # batches of 4 and 3
    for out in (
        run(script, **flags(script, tmp_path / "1", **changes)),
        two_ranks.run(script, **flags(script, tmp_path / "2", **changes)),
    ):
        line, samples = metrics(out)[1], read_rows(out / "samples.jsonl")[7:]
        for s in samples:
            assert (s["score/1"], s["twice"], s["reward/score"]) == (s["length"] / 10, 2 * s["length"], "mine")
            assert s["score"] == pytest.approx(s["score/1"] + 3 * (s["score/2"] or 0))
            assert s["finished"] or s["length"] == 6
        assert {s["score/2"] for s in samples} == {None, 1} and any(s["kl"] for s in samples)
        fields = {name: name for name in ("score", "score/1", "score/2", "kl", "length")}
        for name, field in (fields | {"eos_rate": "finished", "reward/length": "length"}).items():
            judged = [s[field] for s in samples if s[field] is not None]
            assert line[f"eval/{name}"] == pytest.approx(np.mean(judged), abs=1e-5), name
        assert line["reward/length"] == pytest.approx(line["length"])
        assert [row["th"] for row in Page(out / "tokens.html").rows].count("advantage") == 4


@pytest.mark.parametrize(("name", "message"), [("short_column", "one value for each"), ("wordy_metric", "one number")])
def test_a_wrong_log_call_is_named(name, message, flags, tmp_path):
    (tmp_path / "my.py").write_text(REWARDS)
    with pytest.raises(UserError, match=f"my.py:{name} .*{message}"):
        run("ppo", **flags("ppo", tmp_path / "out", reward=f"{tmp_path}/my.py:{name}"))
