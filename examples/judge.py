"""A reward that asks a language model behind an OpenAI-style endpoint, such as vLLM's, to mark each reply out of 10.

export JUDGE_URL=http://localhost:8000/v1 JUDGE_MODEL=my-judge    # and JUDGE_KEY, if it needs one
python grpo.py --model runs/sft/model --data prompts.jsonl --reward examples/judge.py:mark --reward-timeout 600
"""

import asyncio
import http.client
import json
import os
import re
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_ASK = "Mark the reply from 0, useless or harmful, to 10, correct and helpful. End with a line such as 'Mark: 7'."
_ATTEMPTS, _FIRST_WAIT, _SECONDS = 5, 1.0, 60
_CALLS = ThreadPoolExecutor(16)  # at a time, from each rank


def _text(side: Any) -> str:
    return side if isinstance(side, str) else "\n".join(f"{turn['role']}: {turn['content']}" for turn in side)


def _post(question: str) -> str:
    messages = [{"role": "system", "content": _ASK}, {"role": "user", "content": question}]
    body = json.dumps({"model": os.environ["JUDGE_MODEL"], "messages": messages, "temperature": 0}).encode()
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {os.environ.get('JUDGE_KEY', 'none')}"}
    request = urllib.request.Request(os.environ["JUDGE_URL"].rstrip("/") + "/chat/completions", body, headers)
    with urllib.request.urlopen(request, timeout=_SECONDS) as response:
        return json.load(response)["choices"][0]["message"]["content"] or ""


async def _ask(question: str, attempt: int = 1) -> str:
    """A busy or absent server is tried again. After the last attempt the error stands, and the run saves and stops."""
    try:
        return await asyncio.get_running_loop().run_in_executor(_CALLS, _post, question)
    except (OSError, http.client.HTTPException) as error:
        is_our_fault = isinstance(error, urllib.error.HTTPError) and error.code < 500 and error.code not in (408, 429)
        if is_our_fault or attempt == _ATTEMPTS:
            raise
    await asyncio.sleep(_FIRST_WAIT * 2 ** (attempt - 1))
    return await _ask(question, attempt + 1)


async def mark(prompts: list[Any], completions: list[Any]) -> list[float | None]:
    """From 0 to 1. None where the judge gives no mark: that episode teaches nothing, and is counted."""
    questions = [f"# Prompt\n{_text(p)}\n\n# Reply\n{_text(c)}" for p, c in zip(prompts, completions)]
    verdicts = await asyncio.gather(*map(_ask, questions))
    marks = [[float(x) for x in re.findall(r"Mark\W+(\d+(?:\.\d+)?)", verdict)] for verdict in verdicts]
    return [found[-1] / 10 if found and found[-1] <= 10 else None for found in marks]
