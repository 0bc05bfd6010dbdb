"""Tokenised rows, end to end in growing buffers: five bytes a token, and no Python object for each row."""

import hashlib
import json
from array import array
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from common import Example
from plumbing.chat.content import Content

TEMPLATE_KWARGS = "chat_template_kwargs"  # in a record, if the row or the flag has any
PLAIN_PROMPTS = "a plain prompt"  # in `seen`, if a row needed a --prompt-format
BUFFERS = ("ids", "targets", "bounds", "margins", "keys", "records", "record_bounds")


@dataclass(frozen=True)
class Store:
    answers: int  # continuations in each row
    ids: array = field(default_factory=lambda: array("i"))
    targets: array = field(default_factory=lambda: array("B"))
    bounds: array = field(default_factory=lambda: array("q", [0]))  # of each prompt and continuation in `ids`
    margins: array = field(default_factory=lambda: array("f"))
    keys: array = field(default_factory=lambda: array("q"))  # three a row, see `_keys`
    records: array = field(default_factory=lambda: array("B"))  # JSON
    record_bounds: array = field(default_factory=lambda: array("q", [0]))
    columns: dict[str, None] = field(default_factory=dict)  # of all records
    seen: dict[str, None] = field(default_factory=dict)  # each column of --columns that a row had
    counts: Counter[str] = field(default_factory=Counter)  # how often each thing happened to the rows
    places: dict[str, str] = field(default_factory=dict)  # and where first

    def __len__(self) -> int:
        return len(self.margins)

    def count(self, event: str, where: str) -> None:
        self.counts[event] += 1
        self.places.setdefault(event, where)

    def add(self, content: Content, example: Example, seed: int, task: str = "") -> None:
        """`task` tells apart rows that have the same prompt, and that an environment makes differ."""
        for ids in (example.prompt, *example.continuations):
            self.ids.frombytes(ids.tobytes())
            self.bounds.append(len(self.ids))
        self.targets.frombytes(bytes(len(example.prompt)) + b"".join(mask.tobytes() for mask in example.targets or ()))
        self.margins.append(content.margin)
        self.keys.extend(_keys(content, example, seed, task))

    def add_record(self, record: dict[str, Any]) -> None:
        self.columns.update(dict.fromkeys(record))
        self.records.frombytes(json.dumps(record, default=str).encode())
        self.record_bounds.append(len(self.records))

    def extend(self, other: "Store") -> None:
        self.bounds.frombytes((np.array(other.bounds)[1:] + len(self.ids)).tobytes())
        self.record_bounds.frombytes((np.array(other.record_bounds)[1:] + len(self.records)).tobytes())
        for name in ("ids", "targets", "margins", "keys", "records"):
            getattr(self, name).extend(getattr(other, name))
        self.columns.update(other.columns)
        self.seen.update(other.seen)
        self.counts.update(other.counts)
        self.places.update(other.places | self.places)


def _keys(content: Content, example: Example, seed: int, task: str) -> list[int]:
    """Seeded hashes of three things that rows can share: the opening question, the whole prompt, and its tokens."""
    if isinstance(content.prompt, str):
        opening = whole = content.prompt.strip() or content.answers[0]
    else:
        opening = next(turn["content"].strip() for turn in content.prompt if turn["role"] == "user")
        whole = "\n".join(turn["content"].strip() for turn in content.prompt)
    tokens = example.prompt.tobytes().hex() if content.prompt else whole
    texts = (f"{seed} {text}{task}" for text in (opening, whole, tokens))
    digests = (hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts)
    return [int.from_bytes(digest, signed=True) for digest in digests]
