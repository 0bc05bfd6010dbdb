"""An agent on the `openai` client that rewrites its context: it makes a note, forgets the rest, and answers from that.

    python -m examples.note_taker --out runs/notes
    python grpo.py --agent examples/note_taker.py:play --data runs/notes/train.jsonl ...

The note has room for only a few tokens, so the model must learn to put the fact that was asked for in it.
"""

import json
import random
import re
from pathlib import Path

import openai
import tyro

_NAMES = ("Mia", "Omar", "Lena", "Raj", "Kim", "Ivan", "Ada", "Tom")
_TRAINED = "bank park zoo school market station library bakery church museum beach farm hotel garage river castle"
_HELD_OUT = "airport hospital theatre harbour forest bridge office stadium temple lake mall cafe"
_CONNECTIONS = openai.DefaultAsyncHttpxClient()  # making one for each episode would take longer than sampling does


async def play(base_url: str, api_key: str, facts: list[str], name: str, place: str) -> float:
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=_CONNECTIONS)

    async def ask(text: str) -> str:
        answer = await client.chat.completions.create(
            model="policy", messages=[{"role": "user", "content": text}], max_tokens=8
        )
        return answer.choices[0].message.content or ""

    note = await ask(f"{' '.join(facts)}\nWrite a note of where {name} is.")
    answer = await ask(f"Your note: {note}\nWhere is {name}?")
    named = set(re.findall(r"[a-z]+", answer.lower())).intersection(f"{_TRAINED} {_HELD_OUT}".split())
    return float(named == {place})


def write_tasks(out: Path) -> None:
    """Write train.jsonl and held_out.jsonl. No place is in both."""
    rng = random.Random(0)
    out.mkdir(parents=True, exist_ok=True)
    for file, places, count in (("train", _TRAINED, 1000), ("held_out", _HELD_OUT, 200)):
        rows = []
        for _ in range(count):
            where = dict(zip(rng.sample(_NAMES, 3), rng.sample(places.split(), 3)))
            facts = [f"{who} is at the {place}." for who, place in where.items()]
            name = rng.choice(list(where))
            rows.append({"facts": facts, "name": name, "place": where[name]})
        (out / f"{file}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    tyro.cli(write_tasks)
