"""What a run does when the user says nothing: the values of `auto`, prompt formats, hub commits and new tokens."""

import json
import shutil

import pytest
import torch
from faults import run_until
from helpers import (
    CHATML,
    EOS,
    assert_same_run,
    load_lm,
    make_model,
    make_tokenizer,
    metrics,
    own_logprobs,
    read_rows,
    run,
    run_in_full,
    weights,
    write_rows,
)

from plumbing import export, models
from plumbing.console import UserError
from plumbing.storage import model_names, records

CODE = """
def length(completions):
    return [float(len(each)) for each in completions]

class Sum:
    def reset(self, seed):
        return f"{seed % 1000}?"

    def step(self, text):
        return "", float(len(text)), True, False, {}
"""


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    (path := tmp_path_factory.mktemp("code") / "mine.py").write_text(CODE)
    return path


@pytest.mark.parametrize(
    ("script", "is_model", "lora_rank", "wanted"),
    [
        ("grpo", False, 0, dict(kl_coef=0, missing_eos_penalty=0, temperature=1, importance_cap=2, lr=3e-6)),
        ("grpo", True, 2, dict(kl_coef=0.05, missing_eos_penalty=1, lr=3e-5)),
        ("ppo", False, 0, dict(kl_coef=0.05, missing_eos_penalty=0, temperature=0.7, importance_cap=2)),
        ("ppo", True, 0, dict(missing_eos_penalty=1, max_new_tokens=1024)),
        ("sft", None, 2, dict(lr=2e-4, max_length=None)),
    ],
)
def test_auto_follows_the_reward_and_lora(script, is_model, lora_rank, wanted, flags, code, tmp_path):
    given = dict(lr=None, max_new_tokens=None, max_steps=0, eval_data=None, eval_fraction=0, lora_rank=lora_rank)
    given |= {"reward": f"{code}:length"} if is_model is False else {}
    settings = records.read_settings(run(script, **flags(script, tmp_path / "out", **given)))
    assert {name: settings[name] for name in wanted} == wanted


@pytest.mark.parametrize("script", ["ppo", "grpo"])
def test_a_default_limit_that_cuts_most_of_the_first_rollout_stops_the_run(script, flags, code, tmp_path):
    endless = make_model(tmp_path / "model", "gpt2", generation=dict(eos_token_id=EOS), n_positions=32)
    given = flags(script, tmp_path / "out", model=endless, reward=f"{code}:length", max_steps=1)
    with pytest.raises(UserError, match="cut at the default of 16 tokens: set --max-new-tokens"):
        run(script, **given | {"max_new_tokens": None})
    assert metrics(run(script, **given | {"max_new_tokens": 16}))[-1]["eos_rate"] < 0.5


@pytest.mark.parametrize("script", ["grpo", "sample"])
def test_a_group_plays_one_task(script, flags, llama, code, two_ranks, tmp_path):
    """Three groups on two ranks, so that one group is divided."""
    rows, out = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Sum: "}] * 3), tmp_path / "out"
    given = dict(model=llama, data=rows, out=out, environment=f"{code}:Sum", max_new_tokens=20)
    own = dict(samples=4) if script == "sample" else dict(batch_size=12, group_size=4, max_steps=1, save_rollouts=1)
    two_ranks.run(script, **given | own)
    tasks = [
        row["prompt"] for row in read_rows(out / ("rollouts/step-1.jsonl" if script == "grpo" else "samples.jsonl"))
    ]
    assert tasks == [task for task in tasks[::4] for _ in range(4)] and len(set(tasks)) == 3


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder, tokenizer = make_model(tmp_path_factory.mktemp("chat"), num_hidden_layers=1), make_tokenizer()
    tokenizer.chat_template = (
        "{{ 'quiet ' if think is false }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        "{{ eos_token if m.role == 'assistant' }}{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
    )
    tokenizer.save_pretrained(folder)
    return folder


def first_prompt(capsys, tmp_path, model, **changes):
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "1 + 2?"}])
    with pytest.raises(SystemExit):
        run("sample", model=model, data=data, out=tmp_path / "sample", dry_run=True, **changes)
    return capsys.readouterr().out.splitlines()[-1]


def test_a_plain_prompt_for_a_chat_model_needs_a_format(chat_model, llama, tmp_path, capsys):
    with pytest.raises(UserError, match="line 1: .*--prompt-format chat .*--prompt-format raw"):
        first_prompt(capsys, tmp_path, chat_model)
    assert first_prompt(capsys, tmp_path, chat_model, prompt_format="chat") == "[user]1 + 2?[assistant]"
    assert first_prompt(capsys, tmp_path, chat_model, prompt_format="raw") == "1 + 2?"
    assert first_prompt(capsys, tmp_path, llama) == "1 + 2?"
    for changes in (dict(chat_template=chat_model), dict(system_prompt="Be brief")):
        with pytest.raises(UserError, match="--prompt-format chat"):
            first_prompt(capsys, tmp_path, llama, **changes)


def test_the_next_stage_is_prompted_as_the_model_was_trained(chat_model, flags, tmp_path, capsys):
    given = dict(model=chat_model, prompt_format="chat", template_kwargs="think=false", lora_rank=2, max_steps=1)
    out = run("sft", **flags("sft", tmp_path / "sft", **given))
    export.save_checkpoint(out / "checkpoints/step-1", tmp_path / "exported")
    then = run("dpo", **flags("dpo", tmp_path / "dpo", model=out / "model", max_steps=1))
    for model in (out / "model", out / "adapter", out / "checkpoints/step-1", tmp_path / "exported", then / "model"):
        assert first_prompt(capsys, tmp_path, model) == "quiet [user]1 + 2?[assistant]"
    assert first_prompt(capsys, tmp_path, then / "model", template_kwargs="think=true") == "[user]1 + 2?[assistant]"


def test_a_base_model_goes_on_with_raw_text_unless_it_learnt_only_chats(flags, tmp_path, capsys):
    raw = run("sft", **flags("sft", tmp_path / "raw", max_steps=0))
    assert first_prompt(capsys, tmp_path, raw / "model") == "1 + 2?"
    chats = run("sft", **flags("sft", tmp_path / "chats", max_steps=0, prompt_format="chat"))
    assert first_prompt(capsys, tmp_path, chats / "model") == "Assistant:"
    rows = write_rows(tmp_path / "qa.jsonl", [{"question": "a", "answer": "b"}])
    asked = run("sft", **flags("sft", tmp_path / "asked", max_steps=0, data=rows, eval_data=None))
    with pytest.raises(UserError, match="--prompt-format"):
        first_prompt(capsys, tmp_path, asked / "model")


def test_a_hub_models_update_changes_no_stored_run(flags, llama, tmp_path, monkeypatch):
    def publish(model, commit):
        shutil.copytree(model, tmp_path / "hub/models--lab--base/snapshots" / commit)
        (refs := tmp_path / "hub/models--lab--base/refs").mkdir(exist_ok=True)
        (refs / "main").write_text(commit)
        model_names._on_the_hub.cache_clear()  # as in a new process

    def given(name, **changes):
        return flags("dpo", tmp_path / name, model="lab/base", lora_rank=2, save_every=2) | changes

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    publish(llama, "a" * 40)
    whole = run("dpo", **given("whole"))
    run_until(2, "dpo", given("resumed"))
    publish(make_model(tmp_path / "new", num_hidden_layers=1, seed=5), "b" * 40)
    for name in ("adapter", "checkpoints/step-3"):
        merged = models.load_pretrained(str(whole / name), False, torch.float32)[0].state_dict()
        torch.testing.assert_close({key: merged[key] for key in weights(whole)}, weights(whole))
    branch = run("dpo", **given("branch", start_from=whole / "checkpoints/step-2"))
    torch.testing.assert_close(weights(branch), weights(whole))
    assert_same_run(run("dpo", **given("resumed")), whole, 0)
    assert_same_run(run("dpo", **given("named", model=f"lab/base@{'a' * 40}")), whole, 0)
    assert metrics(run("dpo", **given("later"))) != metrics(whole)


@pytest.mark.parametrize(("script", "flag"), [("grpo", "reward"), ("distill", "teacher")])
@pytest.mark.quick_cases(0)
def test_a_resumed_run_keeps_the_commit_of_a_reward_or_a_teacher(script, flag, flags, tmp_path, monkeypatch):
    def publish(commit, seed):
        kind = dict(classifier=True, num_labels=1, pad_token_id=255) if flag == "reward" else {}
        make_model(tmp_path / "hub/models--lab--other/snapshots" / commit, num_hidden_layers=1, seed=seed, **kind)
        (refs := tmp_path / "hub/models--lab--other/refs").mkdir(exist_ok=True)
        (refs / "main").write_text(commit)
        model_names._on_the_hub.cache_clear()  # as in a new process

    def given(name):
        return flags(script, tmp_path / name, max_new_tokens=6, max_steps=2, **{flag: "lab/other"})

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    publish("a" * 40, seed=1)
    whole = run(script, **given("whole"))
    run_until(1, script, given("resumed"))
    publish("b" * 40, seed=2)
    assert_same_run(run(script, **given("resumed")), whole, 0)
    assert model_names.resolve("lab/other").commit == "b" * 40


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma2", dict(lora_rank=2)),  # tied, with a scale inside the embedding and a cap on the logits
        ("phi", dict(train_top_layers=1)),
    ],
)
def test_a_templates_new_tokens_train_and_reach_every_export(family, changes, flags, two_ranks, tmp_path):
    (tmp_path / "t.jinja").write_text(CHATML)
    base = make_model(tmp_path / "base", family)
    rows = [[{"prompt": text, "chosen": "yes", "rejected": "no"}] for text in ("a", "b")]
    data = dict(data=write_rows(tmp_path / "a.jsonl", rows[0]), eval_data=write_rows(tmp_path / "b.jsonl", rows[1]))
    given = dict(model=base, chat_template=tmp_path / "t.jinja", prompt_format="chat", lr=1e-2, **data, **changes)
    out = run_in_full("sft", **flags("sft", tmp_path / "one", **given))
    assert_same_run(two_ranks.run("sft", **flags("sft", tmp_path / "two", **given)), out)
    tokenizer = models.stored_tokenizer(models.resolve(str(out / "model")))
    prompt, answer = map(tokenizer.encode, ("<|im_start|>user\nb<|im_end|>\n<|im_start|>assistant\n", "yes<|im_end|>"))
    for name in ("model", "checkpoints/step-3", *["adapter"] * ("lora_rank" in changes)):
        lm = models.load_pretrained(str(out / name), False, torch.float32)[0]
        assert -own_logprobs(lm, prompt, answer).mean().item() == pytest.approx(metrics(out)[-1]["eval/loss"], abs=1e-4)
        for layer in (lm.get_input_embeddings(), lm.get_output_embeddings()):
            assert not torch.equal(*layer.weight[257:])
        assert torch.equal(lm.get_input_embeddings().weight[:257], load_lm(base).get_input_embeddings().weight)


def test_the_reference_keeps_the_rows_that_the_run_started_with(flags, tmp_path):
    (tmp_path / "t.jinja").write_text(CHATML)
    given = dict(chat_template=tmp_path / "t.jinja", prompt_format="chat", lora_rank=2, lr=1e-2)
    out = run_in_full("ppo", **flags("ppo", tmp_path / "out", **given))
    assert max(line["sampler_gap"] for line in metrics(out)[1:]) < 1e-4
    args = models.ModelArgs(flags("ppo", None)["model"], lora_rank=2)
    policy = models.load_policy(models.describe(args, str(tmp_path / "t.jinja")), 16)
    ids = torch.tensor([[257, 5, 258]])
    before = policy.lm(ids).logits
    policy.lm.get_input_embeddings().token_rows.data += 1
    with models.without_adapters(policy):
        assert torch.equal(policy.lm(ids).logits, before)
    assert not torch.allclose(policy.lm(ids).logits, before)


def test_a_run_names_no_home_folder_and_copies_no_keys(flags, llama, tmp_path, monkeypatch):
    home = tmp_path / "alice"
    shutil.copytree(llama, home / "models/base")
    (home / "work").mkdir()
    (home / "work/keys.py").write_text("KEY = 'hunter2'")
    (home / "work/own.py").write_text("import keys\n" + CODE)
    (home / "work/own.py").chmod(0o600)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(home / "work")
    given = dict(model=home / "models/base", reward="own.py:length", lora_rank=2, max_steps=1, prompt_format="chat")
    first = run("grpo", **flags("grpo", "first", **given, stop="http://me:hunter2@127.0.0.1"))
    second = run("sft", **flags("sft", "second", model="first/adapter", lora_rank=2, max_steps=1))
    files = [path for path in (home / "work" / first).rglob("*") if path.is_file()]
    assert [path.name for path in files if b"hunter2" in path.read_bytes()] == ["args.json"]
    assert {path.name for path in files if not path.stat().st_mode & 0o077} >= {"args.json", "own.py"}
    monkeypatch.chdir(tmp_path)
    for out, base in ((home / "work" / first, "~/models/base"), (home / "work" / second, "./second/base")):
        assert not [path for path in out.glob("[am]*/*") if str(home).encode() in path.read_bytes()]
        assert json.loads((out / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == base
        merged = models.load_pretrained(str(out / "adapter"), False, torch.float32)[0].state_dict()
        torch.testing.assert_close({key: merged[key] for key in weights(out)}, weights(out))
