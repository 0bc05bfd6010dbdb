"""On a GPU: exactness, and then speed beside TRL and vLLM, where those are installed. Run `make gpu-check` first.

    python -m benchmarks.gpu           random weights in real models' shapes: no network, about 13 GB of disk
    python -m benchmarks.gpu --tiny    the same steps at a size for a CPU; its timings mean nothing

Each measurement has a process of its own, so one that fails or hangs costs only its own cell. All that is printed also
goes to report.txt, which you can attach to an issue.
"""

import importlib.metadata
import importlib.util
import platform
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro

from benchmarks import speed
from benchmarks.jobs import Job, Row, make_random_model, table

_PACKAGES = ("torch", "transformers", "triton", "peft", "bitsandbytes", "trl", "vllm")
_ROUNDING = 3  # our error may be this many times the stock model's at the same precision
_FP32_ERROR = 1e-5


@dataclass(frozen=True)
class _Work:
    title: str
    shape: str
    rows: int  # in a step
    micro: int = 1  # rows in a peer's forward pass
    compile: bool = False


_WORK: dict[str, _Work] = {
    "exactness": _Work("Exactness", "Qwen3-0.6B", 4),
    "exactness-hybrid": _Work("Hybrid exactness", "hybrid-100M", 4),
    "exactness-compiled": _Work("Compiled exactness", "Qwen3-0.6B", 4, compile=True),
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
    rows: tuple[str, ...] = tuple(_WORK)  # Which to measure.
    tiny: bool = False  # Tiny models and texts, and nothing compiled.
    ours: str = ""  # More flags for our scripts, as --ours='--micro-batch-tokens 16384'.
    timeout: int = 240  # Seconds after which one measurement counts as failed.
    out: Path = Path("runs/gpu")  # For the report, the models and the workers' log.


def _stage(name: str) -> str:
    return "exactness" if name.startswith("exactness") else name


def _rows(args: Args, name: str, seed: int) -> list[Row]:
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
        }.get(_stage(name), [like_hh(110)])
        prompt, *answers = (rng.integers(2, 1000, max(n // 32 if args.tiny else n, 1)).tolist() for n in lengths)
        text = " ".join(f"w{token}" for token in prompt)
        return dict(prompt=prompt, answers=answers, targets=[[1] * len(a) for a in answers], record={"prompt": text})

    return [row() for _ in range(count)]


def _job(args: Args, name: str) -> Job:
    work = _WORK[name]
    if name == "start-up":
        return Job(name, work.shape, "", [], options=["tiny"] * args.tiny, timeout=args.timeout)
    folder = args.out.resolve() / (work.shape + "-tiny" * args.tiny)
    if not (folder / "tokenizer.json").exists():
        make_random_model(folder, args.tiny, work.shape)
        torch.cuda.empty_cache()
    classifier = speed.classifier_of(str(folder), args.out) if name in ("reward", "ppo") else ""
    stage, turns = "sample" if name in ("long-tail", "turns") else _stage(name), 10 if name == "turns" else 1
    batches = [_rows(args, name, step) for step in range(2 if stage in ("sample", "ppo", "grpo") else 4)]
    new_tokens = 8 if args.tiny else 128
    if stage == "sample":  # short replies are enough to warm up and to profile
        batches[0] = [row | {key: [row[key][0][:new_tokens]] for key in ("answers", "targets")} for row in batches[0]]
    options = ["--compile"] * (work.compile and not args.tiny) + ["--critic", "separate"] * (name == "ppo")
    options += shlex.split(args.ours)
    job = Job(stage, str(folder), classifier, batches, 1, options=options, new_tokens=new_tokens, timeout=args.timeout)
    return replace(job, turns=turns)


def _exactness(result: Any) -> str:
    lines = [
        [name, f"{ours:.1e}", f"{stock:.1e}", "ok" if ours <= _ROUNDING * stock + _FP32_ERROR else "FAILED"]
        for name, (ours, stock) in result["errors"].items()
    ]
    header = ["Error relative to the stock model in fp32", "Ours", "The stock model's at our precision", "Verdict"]
    return f"\n{result['said']}\n{table(header, lines)}"


def _speed(args: Args, bench: speed.Bench, job: Job, micro: int) -> str:
    """TRL has no PPO after 1.12, and its sampler is transformers' `generate`."""
    results = {"ours": bench.measure("ours", replace(job, profile=True))}
    if importlib.util.find_spec("trl") and (job.stage != "ppo" or importlib.metadata.version("trl").startswith("1.12")):
        liger = "+liger" * bool(job.stage == "sft" and importlib.util.find_spec("liger_kernel"))
        theirs = replace(job, batches=[job.batches[0][:4], *job.batches[1:]]) if job.stage == "sample" else job
        results["TRL"] = bench.peer(f"trl/{2 if args.tiny else micro}{liger}", theirs)
    if importlib.util.find_spec("vllm") and job.stage in ("sample", "grpo"):
        options = [each for each in job.options if each != "--compile"] + ["--sampler", "vllm"]  # it compiles itself
        results["ours with vLLM"] = bench.measure("ours", replace(job, options=options, timeout=2 * job.timeout))
    tokens, lines = sum(speed.tokens(row) for batch in job.batches[job.untimed :] for row in batch), []
    for side, x in results.items():
        rate = x and f"{(x['sampled'] or tokens) / x['seconds']:,.0f}"
        lines.append([side, *([rate, f"{x['peak_gib']:.1f}", f"{x.get('loss', np.nan):.4f}"] if x else ["FAILED"] * 3)])
    costs = [f"{x:5.0%}  {key.removeprefix('cost/')}" for key, x in (results["ours"] or {}).items() if "cost/" in key]
    header = ["", "Tokens a second; sampled ones, if it samples", "Peak GiB", "First loss"]
    return "\n".join([" ".join(job.options), table(header, lines), "Our top costs:", *costs])


def _report(args: Args, bench: speed.Bench) -> Iterator[str]:
    installed = {each.name.lower(): each.version for each in importlib.metadata.distributions()}
    versions = [f"{name} {installed[name]}" for name in _PACKAGES if name in installed]
    devices = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    yield ", ".join(
        [platform.platform(), f"Python {platform.python_version()}", f"CUDA {torch.version.cuda}", *versions, *devices]
    )
    for name, work in ((name, work) for name, work in _WORK.items() if name in args.rows):
        if _stage(name) not in ("exactness", "start-up"):
            found = _speed(args, bench, _job(args, name), work.micro)
        elif result := bench.measure("checks", _job(args, name)):
            found = f"{result['seconds']:.1f} s\n{result['said']}" if name == "start-up" else _exactness(result)
        else:
            found = "FAILED\n" + (bench.out / "workers.log").read_text()[-4000:]
        yield f"\n## {work.title}; {work.shape}: {found}"


def main(args: Args) -> None:
    if not (args.tiny or torch.cuda.is_available()):
        sys.exit("error: there is no GPU here. `make test-cuda-build` runs the scripts without one.")
    if not set(args.rows) <= _WORK.keys():
        sys.exit(f"error: --rows are among {', '.join(_WORK)}")
    bench, parts = speed.Bench(args.out), []
    for part in _report(args, bench):
        print(part, flush=True)
        parts.append(part)
        (args.out / "report.txt").write_text("\n".join(parts))
    print(f"The report is {args.out / 'report.txt'}")
    sys.exit(any("FAILED" in part for part in parts))


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
