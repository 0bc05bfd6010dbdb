"""Tasks and their scores from reasoning-gym (pip install reasoning-gym).

python -m examples.reasoning_tasks --task chain_sum --config '{"max_terms": 2, "max_digits": 2}' --out runs/sums
python grpo.py --data runs/sums/train.jsonl --reward examples/reasoning_tasks.py:score ...
"""

import functools
import json
from pathlib import Path
from typing import Any

import reasoning_gym
import tyro
from reasoning_gym.utils import extract_answer

_scorer = functools.cache(reasoning_gym.get_score_answer_fn)


def score(completions: list[Any], entry: list[dict[str, Any]]) -> list[float]:
    """Score by the task's own rule, from 0 to 1. The answer is what <answer> tags hold, or else the whole reply."""
    replies = [completion[-1]["content"] for completion in completions]
    answers = [extract_answer(reply) or reply.strip() for reply in replies]
    return [_scorer(each["metadata"]["source_dataset"])(answer, each) for answer, each in zip(answers, entry)]


def write_tasks(task: str, out: Path, config: str = "{}", train: int = 2000, held_out: int = 200) -> None:
    """Write train.jsonl and held_out.jsonl, with no question twice. `config` has the task's settings, as JSON."""
    entries = reasoning_gym.create_dataset(task, size=train + held_out, seed=0, **json.loads(config))
    distinct = {entry["question"]: entry for entry in entries}
    lines = [json.dumps({"question": text, "entry": entry}, default=str) + "\n" for text, entry in distinct.items()]
    out.mkdir(parents=True, exist_ok=True)
    (out / "held_out.jsonl").write_text("".join(lines[:held_out]))
    (out / "train.jsonl").write_text("".join(lines[held_out:]))
    print(f"{len(lines[held_out:])} tasks to train on and {len(lines[:held_out])} held out, once repeats are dropped")


if __name__ == "__main__":
    tyro.cli(write_tasks)
