"""Makes the files in this folder with a release's own code. No test runs it, and it needs git's history.

    python tests/stored/record.py COMMIT

inputs.tar.xz   two tiny random models, rows, and a tool with its reward. Made once.
COMMIT.tar.xz   what that release stored: for each run, its logs, its checkpoint of step 2 of 3, and its export
numbers.json    for each script, a command with every flag spelt out, and the metrics that 08c9a8b gave for it
"""

import contextlib
import importlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

HERE, WORK = Path(__file__).parent.resolve(), Path("/tmp/stored")
OWN_CODE = """import os

def fail_if_asked(function, prompt):
    assert os.environ.get("FAILING") != function or not prompt.startswith("4")

def tool(prompt, completion):
    fail_if_asked("tool", prompt)
    return None if completion.endswith(tuple("abcdef")) else "[ok]"

def score(prompts, completions):
    for prompt in prompts:
        fail_if_asked("score", prompt)
    return [(text.count("[ok]") + len(text) / 10) * (int(prompt[0]) % 3) for prompt, text in zip(prompts, completions)]
"""
TRAIN = "--model llama --data train.jsonl --eval-data eval.jsonl --batch-size 4 --max-steps 3 --lr 1e-3"
CHATS = TRAIN.replace("train.jsonl --eval-data eval.jsonl", "chats.jsonl --eval-fraction 0.2")
TOOL = f"--environment my.py:tool --reward my.py:score --stop {' '.join('abcdefghijklmnopqrstuvwxyz')}"
SAMPLE = f"--model llama other --reference llama --data train.jsonl --samples 2 --batch-size 4 --seed 1 {TOOL}"
PPO = f"{TRAIN} --reward judge --ppo-epochs 2 --minibatches 2 --kl-target 0.5 --kl-horizon 10 --scale-scores"
GRPO = f"{TRAIN} --batch-size 8 --group-size 4"
# By folder: the script and its flags. A comparison named sample-FUNCTION was stopped by a fault in that function.
RUNS = {
    "cb98424": {
        "sft": f"sft {TRAIN}",
        "dpo": f"dpo {TRAIN} --lora-rank 2 --micro-batch-tokens 20",
        "ppo": f"ppo {PPO} --lora-rank 2 --critic separate",
        "grpo": f"examples.grpo {GRPO} --reward judge --lora-rank 2",
    },
    "992f7d2": {
        "sft": f"sft {TRAIN} --lora-rank 2 --keep-best loss --eval-every 2",
        "reward": f"reward {TRAIN}",
        "grpo": f"grpo {GRPO} {TOOL} --max-turns 3 --resample 2 --ppo-epochs 2",
        "traces": f"sft {TRAIN} --data traces.jsonl --max-length 150 --lora-rank 2",
        "sample": f"sample {SAMPLE}",
        "sample-tool": f"sample {SAMPLE}",
        "sample-score": f"sample {SAMPLE}",
    },
    "08c9a8b": {
        "sft": f"sft {CHATS.removesuffix(' --lr 1e-3')} --lora-rank 2 --chat-template chatml.jinja",
        "reward": f"reward {TRAIN} --lora-rank 2",
        "dpo": f"dpo {CHATS} --train-top-layers 1",
        "ppo": f"ppo {PPO}",
        "grpo": f"grpo {GRPO} --reward my.py:score --lora-rank 2",
        "sample": f"sample {SAMPLE}",
    },
}
NUMBERS = {
    "sft": f"sft {CHATS} --weight-decay 0.1 --warmup-ratio 0.4",
    "reward": f"reward {CHATS}",
    "dpo": f"dpo {TRAIN}",
    "dpo with IPO and LoRA": f"dpo {CHATS} --loss ipo --lora-rank 2",
    "ppo": f"ppo {PPO}",
    "ppo with its own critic and the full KL": f"ppo {PPO} --critic separate --kl-estimator full --critic-warmup 1",
    "ppo with a tool": f"ppo {TRAIN} {TOOL} --max-new-tokens 24 --importance-cap 2",
    "grpo": f"grpo {GRPO} --reward judge",
    "grpo as RLOO": f"grpo {GRPO} --reward judge --leave-one-out --kl-estimator k1 --loss-average constant",
    "grpo as DAPO": f"grpo {GRPO} {TOOL} --max-new-tokens 24 --kl-coef 0 --resample 2 --mask-overlong --ppo-epochs 2"
    " --overlong-buffer 8 --clip-high 0.28 --loss-average response",
    "sample": f"sample {SAMPLE} --max-new-tokens 24",
}


def make_inputs():
    os.environ["TESTS_PYTHON"] = sys.executable
    sys.path[:0] = [str(HERE.parents[1]), str(HERE.parent / "support")]
    from helpers import make_model, make_pairs, write_rows

    tiny = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1)
    make_model("llama", **tiny)
    make_model("other", seed=3, **tiny)
    make_model("judge", classifier=True, num_labels=1, pad_token_id=255, seed=1, **tiny)
    write_rows("train.jsonl", make_pairs(7))
    write_rows("eval.jsonl", make_pairs(1, seed=1))
    write_rows("chats.jsonl", [{"question": row.pop("prompt")} | row for row in make_pairs(10, seed=2)])
    turns = [{"role": role, "content": f"{role} {i}"} for i in range(9) for role in ("user", "assistant")]
    write_rows("traces.jsonl", [{"messages": turns[2 * i :], "tools": [{"name": "f"}]} for i in range(5)])
    Path("my.py").write_text(OWN_CODE)
    Path("chatml.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    pack("inputs", sorted(os.listdir()))


def pack(name, paths):
    def anonymous(member):
        return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(HERE / f"{name}.tar.xz", "w:xz") as archive:
        for path in paths:
            archive.add(path, filter=anonymous)


def run(command, out):
    from plumbing import launch

    script, *words = command.split()
    module, os.environ["FAILING"] = importlib.import_module(script), out.partition("sample-")[2]
    saving = ["--save-every", "2"] * (script != "sample")
    with contextlib.suppress(launch.UserError) if os.environ["FAILING"] else contextlib.nullcontext():
        module.main(launch.parse(module.Args, [*words, *saving, "--out", out]))
    return script.removeprefix("examples."), words


def spelt_out(out):
    words = []
    for name, value in json.loads(Path(out, "args.json").read_text())["settings"].items():
        if name.isidentifier() and name not in ("script", "out"):
            values = [] if isinstance(value, bool) else value if isinstance(value, list) else [value]
            words += [f"--{'no-' * (value is False)}{name.replace('_', '-')}", *map(str, values)]
    return " ".join(words)


def results(out):
    if Path(out, "summary.json").exists():
        return list(json.loads(Path(out, "summary.json").read_text()).values())
    lines, varying = Path(out, "metrics.jsonl").read_text().splitlines(), ("time/", "tokens_per", "peak_", "decode_")
    return [{name: x for name, x in json.loads(line).items() if not name.startswith(varying)} for line in lines]


def record(commit):
    commands = {}
    for name, command in RUNS[commit].items():
        out = Path("runs", name)
        commands[name] = run(command, str(out))
        for needless in [out / "checkpoints/step-3", out / "code"]:
            shutil.rmtree(needless, ignore_errors=True)
        if (out / "best").is_symlink():
            (out / "best").unlink()
            (out / "best").symlink_to("checkpoints/step-2")
    Path("runs/commands.json").write_text(json.dumps(commands))
    pack(commit, ["runs"])
    if commit == "08c9a8b":
        numbers = {}
        for name, command in NUMBERS.items():
            script, _ = run(command, out := f"numbers/{len(numbers)}")
            lines = [{key: x and float(f"{x:.7g}") for key, x in line.items()} for line in results(out)]
            numbers[name] = {"command": f"{script} {spelt_out(out)}", "results": lines}
        entries = (f" {json.dumps(name)}: {json.dumps(entry)}" for name, entry in numbers.items())
        (HERE / "numbers.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")


if __name__ == "__main__":
    commit = sys.argv[1]
    shutil.rmtree(WORK, ignore_errors=True)
    (WORK / "release").mkdir(parents=True)
    tree = subprocess.run(["git", "archive", commit], cwd=HERE.parents[1], capture_output=True, check=True).stdout
    os.chdir(WORK)
    if not (HERE / "inputs.tar.xz").exists():
        os.rmdir("release")
        make_inputs()
        sys.exit("made the inputs: run this again")
    subprocess.run(["tar", "-x", "-C", "release"], input=tree, check=True)
    shutil.unpack_archive(HERE / "inputs.tar.xz", filter="data")
    sys.path.insert(0, str(WORK / "release"))
    record(commit)
