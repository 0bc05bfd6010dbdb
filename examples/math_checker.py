"""A reward that compares mathematical answers with math-verify (pip install math-verify).

    python grpo.py --data gsm8k.jsonl --reward examples/math_checker.py:correct ...

SymPy can hang on an answer such as 9^9^9^9, at times in code that no alarm interrupts. So it runs in a process of its
own, which is killed when it is late.
"""

import atexit
import functools
import multiprocessing
from multiprocessing.pool import Pool
from typing import Any

from math_verify import parse, verify

PATIENCE = 5.0  # seconds for one answer


def _is_right(reply: str, answer: str) -> bool:
    wanted = parse(f"${answer}$", parsing_timeout=3600)
    if not wanted:
        raise ValueError(f"the answer {answer!r} cannot be parsed")
    return verify(wanted, parse(reply, parsing_timeout=3600), timeout_seconds=3600)


@functools.cache
def _worker() -> Pool:
    """A fork needs no import, and this one never touches the GPU."""
    pool = multiprocessing.get_context("fork").Pool(1)
    atexit.register(pool.terminate)
    return pool


def _score(reply: str, answer: str) -> dict[str, float]:
    try:
        return {"score": _worker().apply_async(_is_right, (reply, answer)).get(PATIENCE), "timed_out": 0}
    except multiprocessing.TimeoutError:
        _worker().terminate()
        _worker.cache_clear()
        return {"score": 0, "timed_out": 1}


def correct(completions: list[Any], answer: list[Any]) -> list[dict[str, float]]:
    """Give 1 where a reply's final answer equals the `answer` column, or what follows GSM8K's `####` in it."""
    replies = [each if isinstance(each, str) else each[-1]["content"] for each in completions]
    return [_score(reply, str(each).rpartition("####")[2].strip()) for reply, each in zip(replies, answer)]
