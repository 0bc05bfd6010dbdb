"""Long texts on a CPU: the memory and time of one forward and backward pass, and the time to deal a large batch.

python -m benchmarks.lengths    # random weights, no download; each pass runs in a fresh process (Linux)
"""

import contextlib
import io
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import transformers
import tyro

import common
from fastpath.paths import Paths, WithPaths
from plumbing import launch
from plumbing.models import probe

_TINY = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2)
_WIDE = dict(hidden_size=576, intermediate_size=1536, num_hidden_layers=2, num_attention_heads=9, num_key_value_heads=3)
_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "tiny Llama": ("llama", _TINY),
    "tiny Gemma 3, window 512": ("gemma3_text", _TINY | dict(head_dim=8, sliding_window=512)),
    "tiny Gemma 2, soft cap": ("gemma2", _TINY | dict(head_dim=8, layer_types=["full_attention"])),
    "Llama, 576 wide, 2 layers": ("llama", _WIDE),
}
_PROMPT = 256
_GROUP = (1024,) * 16
_PASSES: dict[str, list[tuple[str, tuple[int, ...]]]] = {
    "memory": [
        *(("tiny Llama", (total - _PROMPT,)) for total in (1000, 2000, 4000, 8000, 16000, 32000)),
        ("tiny Llama", _GROUP),
        *((model, (total - _PROMPT,)) for model in list(_MODELS)[1:3] for total in (8000, 16000)),
    ],
    "time": [("Llama, 576 wide, 2 layers", replies) for replies in ((16384 - _PROMPT,), _GROUP)],
}


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _one_pass(model: str, replies: tuple[int, ...]) -> tuple[float, float]:
    """Seconds, and the GiB that the pass adds to the process."""
    launch.start(0)
    family, shape = _MODELS[model]
    config = transformers.AutoConfig.for_model(family, vocab_size=257, max_position_embeddings=2**15, **shape)
    policy = common.Policy(transformers.AutoModelForCausalLM.from_config(config)).eval()
    with contextlib.redirect_stdout(io.StringIO()):
        probe.choose_paths(policy, 2**15, model, torch.float32)
    rng = np.random.default_rng(0)

    def run(lengths: tuple[int, ...]) -> None:
        example = common.Example(rng.integers(256, size=_PROMPT), tuple(rng.integers(256, size=n) for n in lengths))
        for batch in common.micro_batches([policy], [example]):
            policy(batch)[0].sum().backward()

    run((8,))
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before, started = _resident("VmRSS"), time.perf_counter()
    run(replies)
    return time.perf_counter() - started, (_resident("VmHWM") - before) / 2**30


def _dealing() -> None:
    launch.start(0)
    rng, count, model = np.random.default_rng(0), 8192, WithPaths(None)
    model.paths = Paths("sdpa")
    lengths: dict[str, np.ndarray] = {
        "300 each": np.full(count, 300),
        "200 each": np.full(count, 200),
        "2 to 700": rng.integers(2, 701, count),
        "170 to 260": rng.integers(170, 261, count),
        "18 each": np.full(count, 18),
    }
    print("\n| Tokens an example | Micro-batches of 512 | Seconds to the first | To the last |\n|---|---|---|---|")
    for name, sizes in lengths.items():
        examples = [common.Example(np.arange(size // 2), (np.arange(size - size // 2),)) for size in sizes]
        started = time.perf_counter()
        times = [time.perf_counter() - started for _ in common.micro_batches([model], examples)]
        print(f"| {name} | {len(times)} | {times[0]:.2f} | {times[-1]:.2f} |", flush=True)


def _main(parts: tuple[Literal["memory", "time", "dealing"], ...] = ("memory", "time", "dealing")) -> None:
    """Print Markdown tables.

    Args:
        parts: Which of them.
    """
    print("| Model | Replies | Tokens in all | Seconds | GiB added |\n|---|---|---|---|---|")
    for model, replies in (each for part in parts for each in _PASSES.get(part, [])):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            seconds, added = fresh.submit(_one_pass, model, replies).result()
        print(f"| {model} | {len(replies)} | {_PROMPT + sum(replies):,} | {seconds:.1f} | {added:.2f} |", flush=True)
    if "dealing" in parts:
        _dealing()


if __name__ == "__main__":
    tyro.cli(_main)
