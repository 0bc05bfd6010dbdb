"""Time and memory to load generated preference pairs the size of HH-RLHF's.

OMP_NUM_THREADS=1 RAYON_NUM_THREADS=1 python -m benchmarks.data_size --rows 100000
"""

import json
import os
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

import tyro

from plumbing import data, models


def _write_rows(path: Path, rows: int, words: list[str]) -> None:
    """One to four exchanges and about 1,550 bytes a row, as in HH's helpful-base."""
    rng = random.Random(0)
    pool = rng.choices(words, weights=[1 / rank for rank in range(1, len(words) + 1)], k=200_000)  # Zipf's law

    def sentence(mean_words: int) -> str:
        start = rng.randrange(len(pool) - 2 * mean_words)
        return " ".join(pool[start : start + rng.randint(3, 2 * mean_words)]) + "."

    with path.open("w") as file:
        for _ in range(rows):
            history = "".join(
                f"\n\nHuman: {sentence(14)}\n\nAssistant: {sentence(52)}" for _ in range(rng.randrange(4))
            )
            prompt = f"{history}\n\nHuman: {sentence(14)}\n\nAssistant: "
            file.write(json.dumps({"chosen": prompt + sentence(52), "rejected": prompt + sentence(52)}) + "\n")


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _main(
    rows: int = 100_000,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    max_length: int = 1024,
    chat_template: str | None = None,
) -> None:
    """Args:
    chat_template: A jinja file, in place of the model's own template.
    """
    tokenizer = models.load_tokenizer(models.ModelArgs(model), chat_template)
    pieces = [tokenizer.decode([token]) for token in range(10_000)]
    words = [piece[1:] for piece in pieces if piece.startswith(" ") and piece[1:].isalpha()]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "pairs.jsonl"
        _write_rows(path, rows, words)
        os.environ["PLAIN_RLHF_CACHE"] = folder
        size, memory_before, start = path.stat().st_size, _peak_bytes(), time.process_time()
        datasets = data.load(data.DataArgs((str(path),)), tokenizer, max_length, seed=0, answers=2)
        seconds, memory = time.process_time() - start, _peak_bytes() - memory_before
        tokens = sum(dataset[index].num_tokens for dataset in datasets for index in range(len(dataset)))
        del datasets
        start = time.perf_counter()
        data.load(data.DataArgs((str(path),)), tokenizer, max_length, seed=0, answers=2)
        again = time.perf_counter() - start
    print(f"{rows:,} rows, {size / 1e6:,.0f} MB, {tokens:,} tokens: {seconds:.1f} CPU seconds")
    print(f"again, from the cache: {again:.1f} seconds")
    print(f"peak memory: {memory_before / 1e6:,.0f} MB + {memory / 1e6:,.0f} MB, {memory / tokens:.1f} bytes a token")


if __name__ == "__main__":
    tyro.cli(_main)
