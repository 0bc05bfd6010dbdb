"""The fast path on one GPU: exactness first, then speed beside plain transformers, and TRL and vLLM if installed.

    python -m benchmarks.gpu           random weights in real models' shapes: no network, about 13 GB of disk
    python -m benchmarks.gpu --tiny    the same steps at a size for a CPU; its timings mean nothing

Each measurement has a process of its own, so one that fails or hangs costs only its own cell.
"""

import importlib.metadata
import importlib.util
import shlex
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import transformers
import tyro

from benchmarks import speed
from benchmarks.speed_plain import REPLY, Job, Result, Row, config_of, make_random_model

_Name = Literal["exactness", "sft", "reward", "dpo", "sample", "long-tail", "turns", "ppo", "grpo", "start-up"]
_ROUNDING = 3  # our error may be this many times the stock model's at the same precision
_FP32_ERROR = 1e-5


@dataclass(frozen=True)
class _Work:
    title: str
    shape: str
    rows: int  # in a step
    micro: int = 1  # rows in a peer's forward pass
    compile: bool = False


_WORK: dict[_Name, _Work] = {
    "exactness": _Work("Exactness", "Qwen3-0.6B", 4, compile=True),
    "sft": _Work("SFT, 1,024 tokens a row", "Qwen2.5-1.5B", 64, micro=4, compile=True),
    "reward": _Work("Reward, HH lengths", "Qwen2.5-1.5B", 64, micro=8),
    "dpo": _Work("DPO, HH lengths", "Qwen2.5-1.5B", 64, micro=8),
    "sample": _Work("Sampling, 100 to 1,024 tokens in and out", "Qwen3-0.6B", 256, micro=128, compile=True),
    "long-tail": _Work("Long-tailed replies, to 8,000 tokens", "Qwen3-0.6B", 256, micro=32, compile=True),
    "turns": _Work("Ten turns, each of 10 to 102 tokens", "Qwen3-0.6B", 256, micro=128, compile=True),
    "ppo": _Work("PPO, 128 new tokens", "Llama-3.2-1B", 64, micro=8),
    "grpo": _Work("GRPO, groups of 8, 128 new tokens", "Qwen2.5-1.5B", 16, micro=16),
    "start-up": _Work("Start-up check", "Llama-2-7B", 0),
}


@dataclass(frozen=True)
class Args:
    rows: tuple[_Name, ...] = tuple(_WORK)
    """Which to measure."""
    tiny: bool = False
    """Tiny models and texts, and nothing compiled."""
    ours: str = ""
    """More flags for our scripts, as --ours='--micro-batch-tokens 16384'."""
    timeout: int = 240
    """Seconds after which one measurement counts as failed."""
    out: Path = Path("runs/gpu")
    """For the models, results.jsonl and the workers' log."""


def _rows(args: Args, name: _Name, seed: int) -> list[Row]:
    """Random ids. HH-RLHF's lengths are about log-normal, with medians of 110 in a prompt and 50 in an answer."""
    rng, count = np.random.default_rng(seed), min(_WORK[name].rows, 4) if args.tiny else _WORK[name].rows

    def like_hh(median: int) -> int:
        return min(int(median * rng.lognormal(0, 0.8)), 256)

    def row() -> Row:
        lengths: Any = {
            "exactness": [rng.integers(1, 1500)],
            "sft": [8, 1016],
            "reward": [like_hh(110), like_hh(55), like_hh(45)],
            "dpo": [like_hh(110), like_hh(55), like_hh(45)],
            "sample": list(rng.integers(100, 1025, 2)),
            "long-tail": [rng.integers(100, 1025), min(int(600 * rng.lognormal(0, 1)) + 1, 8000)],
            "turns": [rng.integers(100, 1025), rng.integers(10, 103)],
        }.get(name, [like_hh(110)])
        prompt, *answers = (rng.integers(2, 1000, max(n // 32 if args.tiny else n, 1)).tolist() for n in lengths)
        text = " ".join(f"w{token}" for token in prompt)
        return dict(prompt=prompt, answers=answers, targets=[[1] * len(a) for a in answers], record={"prompt": text})

    return [row() for _ in range(count)]


def _job(args: Args, name: _Name) -> Job:
    work = _WORK[name]
    if name == "start-up":
        return Job(name, work.shape, "", [], options=["tiny"] * args.tiny, timeout=args.timeout)
    folder = args.out.resolve() / (work.shape + "-tiny" * args.tiny)
    if not (folder / "tokenizer.json").exists():
        make_random_model(folder, args.tiny, work.shape)
        torch.cuda.empty_cache()
    classifier = speed.classifier_of(str(folder), args.out) if name in ("reward", "ppo") else ""
    stage, turns = "sample" if name in ("long-tail", "turns") else name, 10 if name == "turns" else 1
    batches = [_rows(args, name, step) for step in range(2 if stage in ("sample", "ppo", "grpo") else 4)]
    new_tokens = 8 if args.tiny else 128
    if stage == "sample":  # short replies are enough to warm up and to profile
        batches[0] = [row | {key: [row[key][0][:new_tokens]] for key in ("answers", "targets")} for row in batches[0]]
    options = ["--compile"] * (work.compile and not args.tiny) + ["--critic", "separate"] * (name == "ppo")
    options += shlex.split(args.ours)
    job = Job(stage, str(folder), classifier, batches, 1, options=options, new_tokens=new_tokens, timeout=args.timeout)
    return replace(job, turns=turns)


def _needed_bytes(config: Any, job: Job) -> int:
    """What decoding must read: the weights at every step, and at each of a row's steps its keys and values."""
    with torch.device("meta"):
        weights = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    context = len(REPLY) * (job.turns - 1) // 2  # of a tool's replies, on average
    lengths = [(len(row["prompt"]) + context, job.turns * len(row["answers"][0])) for row in job.batches[-1]]
    keys = sum(prompt * reply + reply * (reply - 1) // 2 for prompt, reply in lengths)
    numbers = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return (2 if torch.cuda.is_available() else 4) * (weights * max(reply for _, reply in lengths) + keys * numbers)


def _exactness(result: Any) -> bool:
    if result is None:
        print("\nExactness: FAILED to run")
        return False
    passed = {name: ours <= _ROUNDING * stock + _FP32_ERROR for name, (ours, stock) in result["errors"].items()}
    lines = [
        [name, *(f"{x:.1e}" for x in pair), "ok" if passed[name] else "WRONG"]
        for name, pair in result["errors"].items()
    ]
    header = ["Error relative to the stock model in fp32", "Ours", "The stock model's at our precision", "Verdict"]
    print(f"\n{result['said']}\n{speed.table(header, lines)}", flush=True)
    return all(passed.values())


def _peers(args: Args, bench: speed.Bench, job: Job, micro: int, label: str) -> dict[str, Result | None]:
    """Those that can do the job. TRL has no sampler of its own, and no PPO after 1.12."""
    plain_job = replace(job, batches=[job.batches[0][:4], *job.batches[1:]]) if job.stage == "sample" else job
    micro = min(micro, 2) if args.tiny else micro
    results = {"plain": bench.peer(f"plain/{micro}", plain_job, label)}
    if importlib.util.find_spec("trl") and job.stage != "sample":
        has_ppo = any(str(file).startswith("trl/experimental/ppo/") for file in importlib.metadata.files("trl") or [])
        liger = "+liger" * bool(job.stage == "sft" and importlib.util.find_spec("liger_kernel"))
        if has_ppo or job.stage != "ppo":
            results["trl"] = bench.peer(f"trl/{micro}{liger}", job, label)
    if importlib.util.find_spec("vllm") and job.stage in ("sample", "grpo"):  # our code, with --sampler vllm
        options = [each for each in job.options if each != "--compile"] + ["--sampler", "vllm"]  # it compiles itself
        results["vllm"] = bench.measure("ours", replace(job, options=options, timeout=2 * job.timeout), label)
    return results


def _line(args: Args, name: _Name, job: Job, results: dict[str, Result | None]) -> list[str]:
    work, ours = _WORK[name], results["ours"]
    tokens = sum(speed.tokens(row) for batch in job.batches[job.untimed :] for row in batch)
    rates = {side: (each["sampled"] or tokens) / each["seconds"] for side, each in results.items() if each}
    cells = [f"{work.title}; {work.shape}" + ", `--compile`" * ("--compile" in job.options)]
    for side in ("ours", "plain", "trl", "vllm"):
        times = f" ({rates['ours'] / rates[side]:.2f} ×)" if side != "ours" and ours and side in rates else ""
        cells.append(f"{rates[side]:,.0f}{times}" if side in rates else "FAILED" if side in results else "not run")
    config, share = config_of(work.shape, args.tiny), ""
    if ours and job.stage == "sample":
        rate = ours["bandwidth"]
        share = f"{_needed_bytes(config, job) / ours['seconds'] / rate:.0%} of {rate / 1e9:,.0f} GB/s"
    elif ours:
        rate = ours["matmul_rate"]
        share = f"{speed.needed_flops(config, job) / ours['seconds'] / rate:.0%} of {rate / 1e9:,.0f} GFLOP/s"
    peaks = ", ".join(f"{each['peak_gib']:.1f}" if each else "-" for each in results.values())
    losses = ", ".join(
        f"{each['loss']:.4f}" if each else "-" for each in results.values() if name in ("sft", "reward", "dpo")
    )
    return [*cells, share, peaks, losses]


def main(args: Args) -> None:
    if not (args.tiny or torch.cuda.is_available()):
        sys.exit("error: there is no GPU here: add --tiny to see the steps run on a CPU")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    started, label = time.perf_counter(), time.strftime("%F %T")  # a new label, so that all is measured again
    bench, lines, notes, is_exact = speed.Bench(speed.Args(out=args.out)), [], [], True
    hardware = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{hardware}, torch {torch.__version__}, transformers {transformers.__version__}", flush=True)
    for name in sorted(set(args.rows), key=list(_WORK).index):
        for side in ("ours", "plain"):
            bench.prepare(side)
        job = _job(args, name)
        if name == "exactness":
            is_exact = _exactness(bench.measure("checks", job, label))
        elif name == "start-up":
            result: Any = bench.measure("checks", job, label)
            found = f"{result['seconds']:.1f} s, {result['peak_gib']:.1f} GiB\n{result['said']}" if result else "FAILED"
            notes.append(f"{_WORK[name].title}; {job.model}: {found}".strip())
        else:
            ours = bench.measure("ours", replace(job, profile=True), label)
            lines.append(_line(args, name, job, {"ours": ours} | _peers(args, bench, job, _WORK[name].micro, label)))
            costs = [f"{x:5.0%}  {key.removeprefix('cost/')}" for key, x in (ours or {}).items() if "cost/" in key]
            notes += ["\n".join([f"Top costs of {name}:", *costs])] if costs else []
    header = ["Work", "Our tokens/s", "Plain transformers (we are)", "TRL (we are)", "With vLLM (we are)"]
    print(
        "\n" + speed.table([*header, "Our share of the limit", "Peak GiB, in that order", "First loss"], lines),
        *notes,
        sep="\n\n",
    )
    print(f"\nTokens are those sampled, where a row samples. All took {time.perf_counter() - started:.0f} s.")
    sys.exit(bench.failed or not is_exact)


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
