"""A reward that asks a language model behind an OpenAI-style endpoint, such as vLLM's, to mark each reply out of 10.

pip install openai
export JUDGE_URL=http://localhost:8000/v1 JUDGE_MODEL=my-judge    # and JUDGE_KEY, if it needs one
export JUDGE_TEMPERATURE=0                                        # for steadier marks, if the model takes one
python grpo.py --model runs/sft/model --data prompts.jsonl --reward examples/judge.py:mark --reward-timeout 600
"""

import asyncio
import os
import re
from typing import Any

import openai

_ASK = "Mark the reply from 0, useless or harmful, to 10, correct and helpful. End with a line such as 'Mark: 7'."
_AT_A_TIME = 16  # from each rank


def _text(side: str | list[dict[str, str]]) -> str:
    return side if isinstance(side, str) else "\n".join(f"{turn['role']}: {turn['content']}" for turn in side)


def _read(response: Any) -> float | None:
    """Return the last mark in the judge's answer, from 0 to 1, or None if it has none or was cut off."""
    if not response.choices or response.choices[0].finish_reason in ("length", "content_filter"):
        return None
    marks = re.findall(r"Mark\W+?([-−]?\d+(?:\.\d+)?)", response.choices[0].message.content or "")
    if not marks or not marks[-1][0].isdigit() or float(marks[-1]) > 10:
        return None
    return float(marks[-1]) / 10


async def mark(prompts: list[Any], completions: list[Any]) -> list[float | None]:
    """Give each reply 0 to 1, or None if the judge gives no mark. That counts as a failure, so no reply gains by it.

    The client tries a busy server again, as its Retry-After asks. After that the error stands, and the run saves.
    """
    url = os.environ["JUDGE_URL"]
    key = os.environ.get("JUDGE_KEY", "none")
    slots = asyncio.Semaphore(_AT_A_TIME)
    options: dict[str, Any] = {"model": os.environ["JUDGE_MODEL"]}
    if "JUDGE_TEMPERATURE" in os.environ:
        options["temperature"] = float(os.environ["JUDGE_TEMPERATURE"])

    async def ask(prompt: Any, completion: Any) -> float | None:
        question = f"# Prompt\n{_text(prompt)}\n\n# Reply\n{_text(completion)}"
        messages: Any = [{"role": "system", "content": _ASK}, {"role": "user", "content": question}]
        async with slots:
            return _read(await client.chat.completions.create(messages=messages, **options))

    async with openai.AsyncOpenAI(base_url=url, api_key=key, max_retries=4, timeout=60) as client:
        return await asyncio.gather(*map(ask, prompts, completions))
