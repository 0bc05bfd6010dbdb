"""Examples by number, over flat arrays."""

import hashlib
import itertools
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from common import Example
from plumbing.chat.messages import as_text
from plumbing.console import UserError
from plumbing.data.order import in_turn
from plumbing.data.store import FOLLOWS, PROMPT, Store


def _bounds(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros(1, np.int64), sizes.cumsum()])


class Examples:
    """All of a run's, once its sources are read."""

    def __init__(self, store: Store, seed: int) -> None:
        self.store, self.bounds, self.record_bounds = store, _bounds(store["sizes"]), _bounds(store["record_sizes"])
        self.firsts = np.flatnonzero(np.append(store["kinds"], PROMPT) == PROMPT)  # each example's first part
        answers = np.maximum.reduceat(store["sizes"] * (store["kinds"] != PROMPT), self.firsts[:-1])
        self.lengths = store["sizes"][self.firsts[:-1]] + answers  # of each one's longest sequence
        texts, salt = memoryview(store.arrays.pop("texts")), f"{seed} ".encode()
        spans = itertools.pairwise(_bounds(store["text_sizes"]))
        digests = b"".join(hashlib.blake2b(salt + texts[start:end], digest_size=8).digest() for start, end in spans)
        self.openings, self.prompts = np.frombuffer(digests, ">i8").astype(np.int64).reshape(-1, 2).T  # seeded hashes
        self._digest = hashlib.sha256()
        for buffer in (store["ids"], store["targets"], self.bounds, store["margins"], store["records"]):
            self._digest.update(buffer.data)

    def subset(self, selected: np.ndarray, **more: Any) -> "Dataset":
        rows, digest = np.flatnonzero(selected), self._digest.copy()
        digest.update(rows.data)
        return Dataset(self, rows, self.store["margins"][rows], digest.hexdigest(), **more)


@dataclass(frozen=True, eq=False)
class Dataset:
    _all: Examples = field(repr=False)
    _rows: np.ndarray
    margins: np.ndarray  # float32 [rows]
    fingerprint: str  # changes with anything that training reads
    starts: tuple[tuple[str, int], ...] = (("", 0),)  # each --eval-data source's name and first row, if several
    sources: str = ""  # a hash of the rows that all the sources hold, whatever the seed takes of them
    prompting: dict[str, Any] = field(default_factory=dict)  # the prompt_format and template_kwargs, for the export

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int | np.integer) -> Example:
        store, (first, end) = self._all.store, self._all.firsts[self._rows[index] :][:2]
        prompt, *sides = itertools.starmap(slice, itertools.pairwise(self._all.bounds[first : end + 1]))
        return Example(
            store["ids"][prompt].copy(),
            tuple(store["ids"][side].copy() for side in sides),
            tuple(store["targets"][side].astype(bool) for side in sides) or None,
            tuple((store["kinds"][first + 1 : end] == FOLLOWS).tolist()),
        )

    def batches(self, size: int) -> list[tuple[str, np.ndarray]]:
        """All rows in order. A batch is from one source, and comes after its name, or after "" if there is only one."""
        ends = [*(start for _, start in self.starts[1:]), len(self)]
        sources = zip(self.starts, ends)
        return [(name, start + rows) for (name, start), end in sources for rows in in_turn(end - start, size)]

    def largest(self, new_tokens: int = 0) -> Example:
        """The example with the most tokens. A prompt is given a response of `new_tokens`."""
        example = self[np.diff(self._all.bounds[self._all.firsts])[self._rows].argmax()]
        return Example(example.prompt, (np.resize(example.prompt, new_tokens),)) if new_tokens else example

    @property
    def longest(self) -> int:
        """The most tokens in a prompt and one of its answers."""
        return int(self._all.lengths[self._rows].max(initial=0))

    @property
    def prompt_hashes(self) -> np.ndarray:
        """Of each row's prompt as the source has it, whatever the tokenizer."""
        return self._all.prompts[self._rows]

    def record(self, index: int | np.integer) -> dict[str, Any]:
        """A prompt's text or messages, with the rest of its source row. A column that the row lacks is None."""
        start, end = self._all.record_bounds[self._rows[index] :][:2]
        return self._all.store.columns | json.loads(self._all.store["records"][start:end].tobytes())

    def texts(self, flag: str, column: str, rows: Iterable[Any]) -> list[str]:
        """What these prompts' rows have in the column that a flag names, with "" for nothing."""
        if column not in self._all.store.columns:
            raise UserError(f"{flag} {column}: no row has that column. They have {', '.join(self._all.store.columns)}")
        return ["" if (value := self.record(row)[column]) is None else as_text(value, column) for row in rows]


def longer_wins(pairs: Dataset, rows: np.ndarray | None = None) -> float:
    """The accuracy of picking the answer with more targets. A tie counts as half."""
    signs = []
    for pair in (pairs[row] for row in (range(len(pairs)) if rows is None else rows)):
        is_rejected = np.cumsum(np.logical_not(pair.follows)) > 1
        signs.append(np.sign(np.where(is_rejected, -1, 1) @ [mask.sum() for mask in pair.targets or ()]))
    return float(np.mean(signs) + 1) / 2
