"""Teach SmolLM2-135M-Instruct to solve word problems with a calculator, by GRPO, and measure it on held-out ones.

    python -m examples.word_problems --seed 0 --out runs/words-0

The numbers are too large for the model to work with by itself. It must choose the operation, write the sum down for
the tool, and give the result. Before and after are measured alike: greedy, with the tool, and with room to finish.
"""

import json
import random
import re
import subprocess
import sys
from pathlib import Path
from typing import Literal

import tyro

_ROOT = Path(__file__).parent.parent
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NAMES = ("Mia", "Omar", "Lena", "Raj", "Kim", "Ivan", "Ada", "Tom")
_THINGS = ("pens", "coins", "eggs", "stamps", "books", "cards", "nails", "seeds")
# By operation. The last wording of each is never trained on.
_WORDINGS = {
    "+": (
        "{name} has {a} {things} and gets {b} more. How many {things} is that?",
        "One bag holds {a} {things} and another holds {b}. How many are there in all?",
        "{name} finds {a} {things} on Monday and {b} on Tuesday. What is the total?",
        "A shop had {a} {things}. Then {b} more arrived. How many does it have now?",
    ),
    "-": (
        "{name} has {a} {things} and gives away {b}. How many are left?",
        "A shop has {a} {things} and sells {b}. How many remain?",
        "{name} loses {b} of {a} {things}. How many are left?",
        "There were {a} {things}, but {b} were taken. How many are still there?",
    ),
    "*": (
        "There are {a} boxes with {b} {things} each. How many {things} is that?",
        "{name} buys {a} packs of {b} {things}. How many {things} are there in all?",
        "Each of {a} people has {b} {things}. What is the total?",
        "A truck carries {a} crates, and every crate holds {b} {things}. How many {things} does it carry?",
    ),
    "/": (
        "{a} {things} are shared equally among {b} people. How many does each get?",
        "{name} puts {a} {things} into {b} equal piles. How many are in each pile?",
        "{name} packs {a} {things}, {b} to a box. How many boxes is that?",
        "A school splits {a} {things} evenly between {b} classes. How many does one class get?",
    ),
}


def make_problems(count: int, held_out: int, seed: int = 0) -> tuple[list[dict], list[dict]]:
    """Training and held-out rows, with no pair of numbers in both. Half of the held-out ones are in new wordings."""
    rng, rows = random.Random(seed), []
    pairs = [(x, y) for x in range(13, 100) for y in range(12, x)]
    for number, (x, y) in enumerate(rng.sample(pairs, count + held_out)):
        operation = "+-*/"[number % 4]
        large, small = 10 * x + rng.randrange(10), 10 * y + rng.randrange(10)
        sums = [(large, small, large + small), (large, small, large - small), (x, y, x * y), (x * y, y, x)]
        a, b, answer = sums[number % 4]
        is_new = number < held_out // 2
        wording = _WORDINGS[operation][-1] if is_new else rng.choice(_WORDINGS[operation][:-1])
        question = wording.format(a=a, b=b, name=rng.choice(_NAMES), things=rng.choice(_THINGS))
        rows.append({"question": question, "answer": answer, "wording": "new" if is_new else "trained"})
    return rows[held_out:], rows[:held_out]


def _run(script: str, flags: str, *others: str | Path) -> None:
    calculator = _ROOT / "examples/calculator.py"
    shared = ["--reward", f"{calculator}:correct", "--environment", f"{calculator}:tool", "--stop", "="]
    shared += ["--system-prompt", "Answer with one equation."]
    subprocess.run([sys.executable, _ROOT / script, *shared, *flags.split(), *others], check=True)


def _measure(samples: list[dict], rows: list[dict]) -> dict[str, float]:
    """`anywhere` is generous to a model that rambles: the right number at any place in its reply."""
    pairs = list(zip(samples, rows, strict=True))
    columns = {
        "right": [sample["score"] for sample in samples],
        "trained wordings": [sample["score"] for sample, row in pairs if row["wording"] == "trained"],
        "new wordings": [sample["score"] for sample, row in pairs if row["wording"] == "new"],
        "anywhere": [str(row["answer"]) in re.findall(r"\d+", s["completion"].replace(",", "")) for s, row in pairs],
        "used the tool": [any(m["role"] == "tool" and m["content"] for m in s["messages"]) for s in samples],
        "finished": [sample["finished"] for sample in samples],
    }
    return {name: sum(values) / len(values) for name, values in columns.items()}


def main(out: Path, seed: int = 0, steps: int = 36, sampler: Literal["own", "vllm"] = "own") -> None:
    """Write the problems, train, and compare the model before and after. The same command again resumes."""
    out.mkdir(parents=True, exist_ok=True)
    train, held_out = make_problems(2000, 200)
    for name, rows in (("train", train), ("held_out", held_out)):
        (out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    flags = f"--model {_MODEL} --eval-fraction 0 --seed {seed} --max-steps {steps} --batch-size 32 --group-size 4 "
    flags += "--lr 4e-5 --schedule constant --kl-coef 0 --temperature 0.8 --missing-eos-penalty 0.3 "
    flags += f"--sampler {sampler} "
    _run("grpo.py", flags + "--max-new-tokens 64 --max-turns 2", "--data", out / "train.jsonl", "--out", out / "grpo")

    flags = "--temperature 0 --max-new-tokens 320 --batch-size 200 --cache-gib 4"
    models = ("--model", _MODEL, out / "grpo/model")
    _run("sample.py", flags, *models, "--data", out / "held_out.jsonl", "--out", out / "compare")
    samples = [json.loads(line) for line in (out / "compare/samples.jsonl").read_text().splitlines()]
    for name, own in (("before", samples[: len(held_out)]), ("after", samples[len(held_out) :])):
        print(f"{name}: " + ", ".join(f"{what} {share:.1%}" for what, share in _measure(own, held_out).items()))


if __name__ == "__main__":
    tyro.cli(main)
