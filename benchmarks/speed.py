"""Our speed and memory beside tuned TRL's on the same work, or with --plain beside a padded transformers loop.

    python -m benchmarks.speed --data pairs.jsonl

For each model and stage it searches for the peer's best setting, then times us and that setting in turn.
Every measurement is appended to results.jsonl in --out and is never made twice, so a run can be stopped and resumed.
"""

import hashlib
import json
import os
import random
import shlex
import statistics
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TOKENIZERS_PARALLELISM": "false"}

import numpy as np
import torch
import transformers
import tyro

from benchmarks.speed_plain import REPLY, Job, Result, Row, make_random_model
from plumbing import data
from plumbing.chat import tokenizers

Stage = Literal["sft", "reward", "dpo", "ppo", "grpo", "grpo-tool"]
_ROOT = Path(__file__).parent.parent
_SOURCES = sorted([*_ROOT.glob("*.py"), *_ROOT.glob("fastpath/*.py"), *_ROOT.glob("plumbing/**/*.py")])
_CUDA = torch.cuda.is_available()
_TRL = {"1.12": ("trl==1.12.*", "transformers==5.27.1", "requests"), "1.20": ("trl==1.20.*", "transformers==5.27.1")}
_SWITCHES = {"sft": ("packing", "full-logits"), "reward": (), "dpo": ("live-reference",), "ppo": (), "grpo": ()}
_CLUSTER = 4  # rows of nearly one length
_TABLES = {
    "Speed": "times the peer (range) | peer's best setting | times its batch of 8 (untuned, one run) | our seconds | "
    "peer's seconds | our share of the limit",
    "Peak memory": "ours, GiB | peer's fastest setting | peer's leanest setting (on the two longest rows alone)",
    "The same work": "first loss: ours, peer's | first gradient norm: ours, peer's | tokens sampled: ours, peer's | "
    "tokens a row: timed, in the data",
    "The peer's search": "seconds on the search's rows",
}


@dataclass(frozen=True)
class Args:
    data: str | None = None
    """Preference pairs in any layout that the scripts read. By default, made-up rows as long as HH-RLHF's."""
    models: tuple[str, ...] = ("random-1b",) if _CUDA else ("distilbert/distilgpt2",)
    """Hub names or folders. random-1b and random-tiny are made here, with no network."""
    stages: tuple[Stage, ...] = ("sft", "reward", "dpo", "ppo", "grpo", "grpo-tool")
    """grpo-tool has episodes of ten turns."""
    plain: bool = _CUDA
    """The peer is a plain transformers loop, and TRL is not installed. The default on CUDA."""
    out: Path = Path("runs/speed")
    """For results.jsonl, the chosen rows, the reward models and the workers' log."""
    batch_size: int = 64 if _CUDA else 16
    steps: int = 3 if _CUDA else 1
    """Timed steps in each measurement."""
    untimed: int = 1 if _CUDA else 0
    """Whole steps before those. With 0, a 32-token pass and an empty optimizer step warm both sides up."""
    repeats: int = 3
    """0 only searches."""
    search_rows: int = 64 if _CUDA else 8
    """The batch on which the peer's settings are compared."""
    settings: tuple[str, ...] = ()
    """Try only these, as PEER/MICRO_BATCH[+SWITCH]: 1.12/1, 1.20/1+packing, plain/8. Giving one skips the search."""
    extras: tuple[Literal["shared-critic", "leanest", "batch-of-8"], ...] = ("shared-critic", "leanest", "batch-of-8")
    """Which of the further measurements to make."""
    tag: str = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:8]
    """Under a new tag the repeats run again, and the search is kept. By default, a hash of our code."""
    peer_tag: str | None = None
    """Reuse the peer's repeats from this tag, and time only us. Quick, but the two no longer alternate."""
    ours: str = ""
    """More flags for our scripts, as --ours='--micro-batch-tokens 2048'."""
    threads: int = min(os.cpu_count() or 1, 8)
    run: bool = True
    """--no-run reports what has been measured so far."""


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def interpreter(side: str) -> str:
    """The interpreter for a side. TRL's environments are built when first needed."""
    if side not in _TRL:
        return sys.executable
    folder = _ROOT / f".venv-trl-{side}"
    python = str(folder / "bin" / "python")
    if not (folder / "ready").exists():
        print(f"building {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "torch==2.13.0", *_TRL[side]], check=True)
        (folder / "ready").touch()
    return python


class Bench:
    """Runs jobs in one worker for each side, and remembers their results."""

    def __init__(self, args: Args) -> None:
        self._args, self._out = args, args.out.resolve()
        (self._out / "tmp").mkdir(parents=True, exist_ok=True)
        with (self._out / "results.jsonl").open("a+") as file:
            file.seek(0)
            self._known = {line["key"]: line["result"] for line in map(json.loads, file)}
        self._workers: dict[str, subprocess.Popen[str]] = {}
        self.failed = False

    def _worker(self, side: str) -> Any:
        if side not in self._workers:
            threads = str(self._args.threads)
            changes = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads, "TMPDIR": str(self._out / "tmp")}
            command = [interpreter(side), "-m", "benchmarks.speed_" + ("trl" if side in _TRL else side)]
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            with (self._out / "workers.log").open("a") as log:
                self._workers[side] = subprocess.Popen(
                    command, stderr=log, cwd=_ROOT, env=os.environ | changes, **pipes
                )
        return self._workers[side]

    def prepare(self, side: str) -> None:
        """Have a worker do its imports ahead of its job."""
        self._worker(side)

    def measure(self, side: str, job: Job, label: str, wanted: bool = True) -> Result | None:
        """None if the job failed, or is not known and not `wanted`. `label` tells repeats apart."""
        key = _digest([side, asdict(job), label, self._args.threads, _CUDA])
        if key in self._known or not (wanted and self._args.run):
            return self._known.get(key)
        path, result_path = self._out / f"{key}.job", self._out / f"{key}.result"
        path.write_text(json.dumps(asdict(job)))
        worker = self._worker(side)
        print(path, file=worker.stdin, flush=True)
        if not worker.stdout.readline():
            self._workers.pop(side).wait()
        path.unlink()
        name = " ".join(
            [
                Path(job.model).name,
                job.stage,
                side,
                f"micro {job.micro}" * (side not in ("ours", "checks")),
                *job.options,
            ]
        )
        if not result_path.exists():
            print(f"{name}: FAILED, see {self._out / 'workers.log'}", file=sys.stderr)
            self.failed = True
            return None
        result = self._known[key] = json.loads(result_path.read_text())
        result_path.unlink()
        with (self._out / "results.jsonl").open("a") as file:
            print(json.dumps({"key": key, "name": name, "label": label, "result": result}), file=file)
        print(f"{name} ({label}): {result['seconds']:.2f} s, {result['peak_gib']:.2f} GiB", file=sys.stderr)
        return result

    def peer(self, setting: str, job: Job, label: str, wanted: bool = True) -> Result | None:
        """Rows go to a peer sorted by length, which is length grouping at its best, unless it is `ungrouped`."""
        head, *options = setting.split("+")
        side, micro = head.split("/")
        batches = job.batches if "ungrouped" in options else [sorted(batch, key=_width) for batch in job.batches]
        size = min(int(micro), job.sequences)
        return self.measure(side, replace(job, batches=batches, micro=size, options=options), label, wanted)


def _width(row: Row) -> int:
    return len(row["prompt"]) + max(map(len, row["answers"]), default=0)


def tokens(row: Row) -> int:
    return len(row["prompt"]) + sum(map(len, row["answers"]))


def _made_up_pairs(tokenizer: Any) -> str:
    """JSONL with log-normal lengths: medians of about 110 tokens in a prompt and 50 in an answer."""
    rng = random.Random(0)
    words = [tokenizer.decode([i]).strip() for i in range(min(len(tokenizer), 5000))]
    words = [w for w in words if w.isalnum() and len(tokenizer.encode(" " + w, add_special_tokens=False)) == 1]

    def text(median: int) -> str:
        return "".join(" " + w for w in rng.choices(words, k=1 + int(median * rng.lognormvariate(0, 0.8))))

    rows = ({"prompt": text(110), "chosen": text(55), "rejected": text(45)} for _ in range(1000))
    return "".join(json.dumps(row) + "\n" for row in rows)


def _all_rows(args: Args, model: str, stage: str) -> list[Row]:
    """The data as our scripts tokenise it, kept on disk so that later runs time the very same ids."""
    answers, limit = {"sft": (1, 512), "ppo": (0, 256)}.get(stage, (2, 512))
    path = args.out / f"rows-{_digest([model, args.data, answers])}.json"
    if not path.exists():
        tokenizer, source = tokenizers.load(model), args.data or str(args.out / "made-up.jsonl")
        if not args.data:
            Path(source).write_text(_made_up_pairs(tokenizer))
        dataset, _ = data.load(
            data.DataArgs((source,), eval_fraction=0, max_length=limit), tokenizer, limit, 0, answers
        )
        rows = [
            {
                "prompt": example.prompt.tolist(),
                "answers": [answer.tolist() for answer in example.continuations],
                "targets": [mask.astype(int).tolist() for mask in example.targets or ()],
                "record": {"prompt": dataset.record(i)["prompt"]} if stage == "ppo" else None,
            }
            for i, example in ((i, dataset[i]) for i in range(len(dataset)))
        ]
        path.write_text(json.dumps(rows))
    return json.loads(path.read_text())


def typical(rows: Sequence[Row], count: int, seed: int) -> list[Row]:
    """A shuffled batch whose mean prompt, answer and target counts are close to those of all the rows.

    It has four rows of nearly one length for each band of lengths. Sorted, it gives a peer micro-batches
    with as little padding as grouping a whole file by length would.
    """
    rng = np.random.default_rng(seed)
    widths = np.array([_width(row) for row in rows])
    sizes = np.array([[_width(r), len(r["prompt"]), tokens(r), sum(map(sum, r["targets"]))] for r in rows]) + 1
    bands = np.array_split(np.sort(widths), -(-count // _CLUSTER))
    pools = [np.abs(widths - band.mean()).argsort(kind="stable")[: 6 * _CLUSTER] for band in bands]
    draws = [np.concatenate([rng.permutation(pool)[:_CLUSTER] for pool in pools])[:count] for _ in range(300)]
    best = min(draws, key=lambda draw: np.abs(sizes[draw].mean(0) / sizes.mean(0) - 1).max())
    return [rows[i] for i in rng.permutation(best)]


def _folders(args: Args, name: str) -> tuple[str, str]:
    """The policy, and one saved classifier with a random head, from which every side starts."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = str(Path(name).resolve()) if Path(name).exists() else name
    if name in ("random-1b", "random-tiny"):
        model = str(args.out.resolve() / name)
        if not Path(model, "tokenizer.json").exists():
            make_random_model(Path(model), tiny=name == "random-tiny")
    return model, classifier_of(model, args.out)


def classifier_of(model: str, out: Path) -> str:
    folder = out.resolve() / f"classifier-{_digest(model)}"
    if not (folder / "tokenizer.json").exists():
        torch.manual_seed(0)
        lm = transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=1)
        lm.config.score_mean = 0.0  # as reward.py's models have
        lm.save_pretrained(folder)
        tokenizers.load(model).save_pretrained(folder)
    torch.cuda.empty_cache()
    return str(folder)


def _prompts(batch_size: int, stage: str) -> int:
    """In GRPO each has 8 responses."""
    return max(1, batch_size // {"grpo": 4, "grpo-tool": 8}.get(stage, 1))


def make_job(args: Args, name: str, stage: str) -> tuple[Job, list[Row]]:
    """A job on typical rows, and all the rows."""
    model, classifier = _folders(args, name)
    rows = _all_rows(args, model, "ppo" if "grpo" in stage else stage)
    batches = [typical(rows, _prompts(args.batch_size, stage), step) for step in range(args.untimed + args.steps)]
    job = Job(stage.removesuffix("-tool"), model, classifier, batches, args.untimed)
    return replace(job, turns=10, new_tokens=16) if stage == "grpo-tool" else job, rows


def our_job(args: Args, job: Job, critic: str = "separate") -> Job:
    return replace(job, options=shlex.split(args.ours) + (["--critic", critic] if job.stage == "ppo" else []))


def needed_flops(config: Any, job: Job, critic: bool = True) -> int:
    """Matrix products that the timed steps need: no padding, each prompt once, causal attention, logits at targets."""
    with torch.device("meta"):
        trunk = transformers.AutoModel.from_config(config)
    weights = sum(m.weight.numel() for m in trunk.modules() if isinstance(m, torch.nn.Linear | transformers.Conv1D))
    heads = config.num_attention_heads
    attention = 4 * config.num_hidden_layers * heads * (getattr(config, "head_dim", 0) or config.hidden_size // heads)
    body = head = 0  # of one forward pass
    for row in (row for batch in job.batches[job.untimed :] for row in batch):
        replies = [job.new_tokens * job.turns] * (job.group_size if job.stage == "grpo" else 1)
        with_tools = [length + len(REPLY) * (job.turns - 1) for length in replies]
        prompt, answers = len(row["prompt"]), [len(answer) for answer in row["answers"]] or with_tools
        pairs = prompt * (prompt + 1) // 2 + sum(n * prompt + n * (n + 1) // 2 for n in answers)
        body += 2 * weights * (prompt + sum(answers)) + attention * pairs
        head += 2 * config.vocab_size * config.hidden_size * (sum(map(sum, row["targets"])) or sum(replies))
    # A backward pass costs two forward ones. PPO's single passes: sampling, reference, reward and the critic's values.
    ppo = (2 + 3 * job.ppo_epochs) * (body + head) + body + critic * (1 + 3 * job.ppo_epochs) * body
    passes = {"sft": 3, "dpo": 4, "grpo": 5}  # GRPO's: sampling, the reference and one update
    return {"reward": 3 * body, "ppo": ppo}.get(job.stage) or passes[job.stage] * (body + head)


def _search(args: Args, bench: Bench, job: Job) -> dict[str, Result]:
    """Micro-batches double until they are clearly slower than the best, and a clearly slower version is dropped."""
    found: dict[str, Result] = {}

    def is_close(setting: str, margin: float) -> bool:
        if result := bench.peer(setting, job, "search"):
            found[setting] = result
        return result is not None and result["seconds"] <= margin * min(r["seconds"] for r in found.values())

    if args.settings:
        for setting in args.settings:
            is_close(setting, 1)
        return found
    sides = ["plain"] if args.plain else ["1.12"] if job.stage == "ppo" else list(_TRL)
    first, *others = [size for size in ((4, 8, 16, 32, 64) if _CUDA else (1, 2, 4, 8)) if size <= job.sequences]
    for side in sides:
        is_close(f"{side}/{first}", 1)
    for side in [side for side in sides if is_close(f"{side}/{first}", 1.25)]:
        for size in others:
            if not is_close(f"{side}/{size}", 1.1):
                break
        for switch in _SWITCHES[job.stage] if side in _TRL else ():
            if switch == "packing":
                is_close(f"{side}/1+packing", 1)
            elif switch != "full-logits" or side == "1.12":  # 1.20 has one way to compute the loss
                plain = [name for name in found if name.startswith(side) and "+" not in name]
                is_close(min(plain, key=lambda name: found[name]["seconds"]) + "+" + switch, 1)
    return found


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The median of the repeats' own ratios of seconds, with the lowest and highest."""
    ratios = [their / our for our, their in zip(ours, theirs, strict=True)]
    return f"**{statistics.median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f}, n={len(ratios)})"


def _both(name: str, ours: Result, theirs: Result) -> str:
    return f"{ours[name]:.6g}, {theirs[name]:.6g}" if theirs.get(name) else ""


def _compare(args: Args, bench: Bench, name: str, stage: str, tables: dict[str, list[list[str]]]) -> None:
    """Measure one stage of one model, and add its lines to the tables."""
    job, rows = make_job(args, name, stage)
    title = [Path(name).name, stage]
    small = replace(
        job, batches=[typical(rows, _prompts(args.search_rows, stage), step) for step in range(args.untimed + 1)]
    )
    found = {} if len(args.settings) == 1 else _search(args, bench, small)
    if not found and len(args.settings) != 1:
        return
    tables["The peer's search"].append([*title, ", ".join(f"{s}: {r['seconds']:.2f}" for s, r in found.items())])
    best = min(found, key=lambda setting: found[setting]["seconds"], default=None) or args.settings[0]

    pairs: dict[str, list[tuple[Result, Result]]] = {"separate": [], "shared": []}
    for repeat in range(1, args.repeats + 1):
        label, peer_label = (f"{tag}, {best}, repeat {repeat}" for tag in (args.tag, args.peer_tag))
        ours = {"separate": bench.measure("ours", our_job(args, job), label)}
        theirs = bench.peer(best, job, label if args.peer_tag is None else peer_label)
        if stage == "ppo":
            ours["shared"] = bench.measure("ours", our_job(args, job, "shared"), label, "shared-critic" in args.extras)
        for critic, result in ours.items():
            pairs[critic] += [(result, theirs)] if result and theirs else []
    if not pairs["separate"]:
        return

    eight = bench.peer(best.split("/")[0] + "/8+ungrouped", job, "batch of 8", "batch-of-8" in args.extras)
    lean = min(found, key=lambda setting: found[setting]["peak_gib"], default=best)
    lean += "+small-rollout" if stage == "ppo" and not args.plain else ""
    longest = replace(job, batches=[sorted(batch, key=_width)[-2:] for batch in job.batches[: args.untimed + 1]])
    leanest = bench.peer(lean, longest, "leanest", "leanest" in args.extras)
    timed = [row for batch in job.batches[job.untimed :] for row in batch]
    lengths = ", ".join(f"{statistics.mean(map(tokens, these)):.0f}" for these in (timed, rows))
    config = transformers.AutoConfig.from_pretrained(job.model)
    for critic in filter(pairs.get, pairs):
        title = [title[0], stage + (f", {critic} critic" if stage == "ppo" else "")]
        us, them = zip(*pairs[critic])
        our_times, their_times = ([result["seconds"] for result in side] for side in (us, them))
        seconds, rate = statistics.median(our_times), max(result["matmul_rate"] for result in us)
        share = needed_flops(config, job, critic == "separate") / seconds / rate
        speed = [ratio(our_times, their_times), best + " (packing changes the work)" * ("packing" in best)]
        speed += [f"{eight['seconds'] / seconds:.2f}" if eight else "", f"{seconds:.2f}"]
        speed += [f"{statistics.median(their_times):.2f}", f"{share:.0%} of {rate / 1e9:,.0f} GFLOP/s"]
        peaks = [f"{max(result['peak_gib'] for result in side):.2f}" for side in (us, them)]
        same = [
            _both(key, us[0], them[0]) if job.stage in ("sft", "reward", "dpo") else "" for key in ("loss", "grad_norm")
        ]
        tables["Speed"].append(title + speed)
        tables["Peak memory"].append([*title, *peaks, f"{leanest['peak_gib']:.2f} ({lean})" if leanest else ""])
        tables["The same work"].append([*title, *same, _both("sampled", us[0], them[0]), lengths])


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def main(args: Args) -> None:
    if _CUDA and not args.plain:
        sys.exit("error: the comparison with TRL is for CPUs: add --plain, or set CUDA_VISIBLE_DEVICES=''")
    bench = Bench(args)
    tables: dict[str, list[list[str]]] = {title: [] for title in _TABLES}
    for name in args.models:
        for stage in args.stages:
            _compare(args, bench, name, stage, tables)
    hardware = f"{torch.cuda.get_device_name()}, bf16" if _CUDA else f"{args.threads} CPU threads, fp32"
    print(f"\n{hardware}, torch {torch.__version__}, batch {args.batch_size}, steps {args.steps}, tag {args.tag}.")
    print("A setting is PEER/MICRO_BATCH[+SWITCH], where the peer is a version of TRL or the plain loop.")
    for title, header in _TABLES.items():
        print(f"\n### {title}\n\n{table(['model', 'stage', *header.split(' | ')], tables[title])}")
    sys.exit(bench.failed)


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
