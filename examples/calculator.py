"""A reward that checks arithmetic, and problems to use it on.

python -m examples.calculator --out runs/sums
python ppo.py --reward examples/calculator.py:correct --data runs/sums/train.jsonl ...
"""

import json
import random
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

import tyro

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)")  # the minus of "5-3" is no sign


def final_number(text: str) -> Decimal | None:
    """The first number after GSM8K's `####`, or without that mark, the last number in the text."""
    _, mark, rest = text.replace("$", "").rpartition("####")
    numbers = _NUMBER.findall(rest)
    return Decimal(numbers[0 if mark else -1].replace(",", "")) if numbers else None


def correct(completions: list[Any], answer: list[Any], **kwargs: Any) -> list[float]:
    """1 where a completion's final number is that of the row's `answer` column, else 0."""
    texts = [each if isinstance(each, str) else each[-1]["content"] for each in completions]
    wanted = [final_number(str(each)) for each in answer]
    if None in wanted:
        raise ValueError(f"the answer {answer[wanted.index(None)]!r} holds no number")
    return [float(final_number(text) == number) for text, number in zip(texts, wanted)]


def write_problems(out: Path, largest: int = 40, held_out: int = 128, seed: int = 0) -> None:
    """Write train.jsonl and eval.jsonl: sums and differences. No pair of numbers is in both, in either order."""
    pairs = [(a, b) for a in range(2, largest + 1) for b in range(1, a)]
    rng = random.Random(seed)
    rng.shuffle(pairs)
    lines = []
    for a, b in pairs:
        sign, answer = rng.choice([("+", a + b), ("-", a - b)])
        prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"What is {a} {sign} {b}?"}]
        lines.append(json.dumps({"prompt": prompt, "answer": answer}) + "\n")
    out.mkdir(parents=True, exist_ok=True)
    (out / "eval.jsonl").write_text("".join(lines[:held_out]))
    (out / "train.jsonl").write_text("".join(lines[held_out:]))


if __name__ == "__main__":
    tyro.cli(write_problems)
