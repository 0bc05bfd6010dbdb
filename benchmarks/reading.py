"""Measures the CPU time and the peak memory that reading pairs takes, with the token cache off.

    python -m benchmarks.reading
    python -m benchmarks.reading --rows 1000000 --turns 1 --words 10

By default the rows are transcripts of about the size of HH's. They are made up, of the tokenizer's own words at the
frequencies of a natural language. `--data` reads a file of your own pairs instead.
"""

import itertools
import json
import os
import random
import re
import resource
import sys
import tempfile
import time
from pathlib import Path

import tyro
from transformers import PreTrainedTokenizerFast

from plumbing import data
from plumbing.chat import tokenizers
from plumbing.chat.templates import ChatFormat

_MAX_LENGTH = 1024


def _write_transcripts(path: Path, tokenizer: PreTrainedTokenizerFast, rows: int, turns: int, words: int) -> None:
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    vocabulary = [text.strip() for text in texts if re.fullmatch(" [A-Za-z]+", text)]
    zipf = list(itertools.accumulate(1 / rank for rank in range(1, len(vocabulary) + 1)))
    rng = random.Random(0)

    def message(speaker: str) -> str:
        said = " ".join(rng.choices(vocabulary, cum_weights=zipf, k=words))
        return f"\n\n{speaker}: {said}."

    with path.open("w") as file:
        for _ in range(rows):
            prompt = message("Human")
            for _ in range(turns - 1):
                prompt += message("Assistant") + message("Human")
            row = {"chosen": prompt + message("Assistant"), "rejected": prompt + message("Assistant")}
            file.write(json.dumps(row) + "\n")


def _peak_mib() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 2**20 if sys.platform == "darwin" else peak / 2**10


def _measure(path: Path, tokenizer: PreTrainedTokenizerFast) -> None:
    mib_before = _peak_mib()
    started = time.process_time()
    data.load(
        data.DataArgs((str(path),), max_length=_MAX_LENGTH), ChatFormat(tokenizer), _MAX_LENGTH, seed=0, answers=2
    )
    seconds = time.process_time() - started
    print(f"{path.stat().st_size / 2**20:,.0f} MiB of rows took {seconds:,.1f} CPU seconds")
    print(f"Peak memory was {_peak_mib():,.0f} MiB, and {mib_before:,.0f} MiB before reading")


def _main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rows: int = 6000,
    turns: int = 3,
    words: int = 32,
    data: Path | None = None,
) -> None:
    """Args:
    model: Only its tokenizer and chat template are loaded.
    rows: The number of pairs to make up.
    turns: The user's messages in each transcript.
    words: The words in each message.
    data: A file of pairs to read in place of the made-up ones.
    """
    os.environ["PLAIN_RLHF_CACHE"] = ""
    tokenizer = tokenizers.load(model)
    with tempfile.TemporaryDirectory() as folder:
        if data is None:
            data = Path(folder, "pairs.jsonl")
            _write_transcripts(data, tokenizer, rows, turns, words)
        _measure(data, tokenizer)


if __name__ == "__main__":
    tyro.cli(_main)
