"""What the sides of speed.py and gpu.py share. TRL's side runs elsewhere, so this imports nothing of ours."""

import collections
import contextlib
import json
import multiprocessing
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

Row = dict[str, Any]  # "prompt" ids, "answers" (lists of ids), their "targets" masks, and a prompt's source "record"
Result = dict[str, float]
REPLY = list(range(100, 116))  # ids
_DIMENSIONS = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"
)
_HEADS = ("linear_num_key_heads", "linear_num_value_heads")
SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "Qwen3-0.6B": ("qwen3", (151936, 1024, 3072, 28, 16, 8, 128), {}),
    "Llama-3.2-1B": ("llama", (128256, 2048, 8192, 16, 32, 8, 64), {}),
    # For Qwen2's own class, transformers would replace the made-up tokenizer.
    "Qwen2.5-1.5B": ("llama", (151936, 1536, 8960, 28, 12, 2, 128), {"attention_bias": True}),
    "Llama-2-7B": ("llama", (32000, 4096, 11008, 32, 32, 32, 128), {"tie_word_embeddings": False}),
    "qwen3-small": ("qwen3", (128, 64, 128, 2, 4, 2, 64), {}),
    "hybrid-100M": ("qwen3_5_text", (4096, 768, 2304, 12, 6, 1, 128), dict.fromkeys(_HEADS, 6)),
    "hybrid-tiny": ("qwen3_5_text", (1024, 32, 64, 4, 4, 2, 32), dict.fromkeys(_HEADS, 1) | {"linear_key_head_dim": 8}),
    "llama-tiny": ("llama", (1024, 32, 64, 2, 4, 2, 32), {}),
}


@dataclass(frozen=True)
class Job:
    """One measurement, the same for every side."""

    stage: str
    model: str
    classifier: str  # the reward stage's start, and PPO's reward model and critic
    batches: list[list[Row]]  # one for each step
    untimed: int = 0  # leading steps. With none, `warm_up` runs instead.
    micro: int = 1  # rows in a peer's forward pass
    options: list[str] = field(default_factory=list)  # a peer's switches, or our flags
    new_tokens: int = 48  # every turn in PPO and GRPO has exactly this many, so that all sides do the same work
    ppo_epochs: int = 2
    lr: float = 1e-6
    group_size: int = 8  # GRPO's responses to each prompt
    turns: int = 1  # in GRPO and sampling. Between two turns a tool replies with `REPLY`.
    profile: bool = False  # after the timed steps, run the first again under the profiler
    timeout: int = 0  # seconds after which the job fails; 0 is no limit

    @property
    def sequences(self) -> int:
        """In a step, for a peer to split into micro-batches."""
        return len(self.batches[0]) * (self.group_size if self.stage == "grpo" else 1)


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gib() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def warm_up(job: Job, lms: Sequence[Any], optimizer: torch.optim.Optimizer) -> None:
    """Touch the weights and allocate Adam's state, far more cheaply than a step. Zero gradients change no weight."""
    if job.untimed:
        return
    for lm in lms:
        output = lm.base_model(input_ids=torch.arange(32, device=lm.device)[None], use_cache=False)[0].sum()
        if output.requires_grad:
            output.backward()
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()


def time_steps(job: Job, step: Callable[[int], Result]) -> Result:
    """The first step's metrics, with the seconds that the timed steps took."""
    marks, metrics = [now()], []
    for index in range(len(job.batches)):
        metrics.append(step(index))
        marks.append(now())
    sampled = sum(each.get("sampled", 0) for each in metrics[job.untimed :])
    result = metrics[0] | {"seconds": marks[-1] - marks[job.untimed], "sampled": sampled, "peak_gib": peak_gib()}
    if job.profile:
        with top_costs(result):
            step(0)
    return result


@contextlib.contextmanager
def top_costs(result: Result) -> Iterator[None]:
    """Add the five kernels, or on a CPU operators, with the largest shares of the device's time."""
    cuda, kinds = torch.cuda.is_available(), torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CUDA if cuda else kinds.CPU]) as profile:
        yield
        now()
    costs: collections.Counter[str] = collections.Counter()
    for event in profile.key_averages():
        if not event.is_user_annotation:
            costs[event.key[:70]] += event.self_device_time_total if cuda else event.self_cpu_time_total
    result |= {f"cost/{name}": cost / max(costs.total(), 1) for name, cost in costs.most_common(5)}


def serve(measure: Callable[[Job], Result]) -> None:
    """Read job files' names from stdin, put each result beside its job, and answer with a line.

    On a CPU each job runs in a fork: fresh memory with no second import. CUDA cannot fork, so there one job is all.
    """

    def work(path: Path) -> None:
        torch.manual_seed(0)
        job = Job(**json.loads(path.read_text()))
        signal.alarm(job.timeout)
        path.with_suffix(".result").write_text(json.dumps(measure(job)))

    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the libraries print goes to the log
    for line in sys.stdin:
        if torch.cuda.is_available():
            return work(Path(line.strip()))
        process = multiprocessing.get_context("fork").Process(target=work, args=(Path(line.strip()),))
        process.start()
        process.join()
        print("done", file=answers, flush=True)


def load(name: str, classifier: bool = False, dtype: torch.dtype = torch.float32) -> Any:
    """The stock transformers model, without dropout, and with GPT-2's GELU as one kernel, as ours has it."""
    config = transformers.AutoConfig.from_pretrained(name)
    config.update({key: 0.0 for key in config.to_dict() if key.endswith(("dropout", "pdrop"))})
    config.update({"activation_function": "gelu_pytorch_tanh"} if config.model_type == "gpt2" else {})
    kind = transformers.AutoModelForSequenceClassification if classifier else transformers.AutoModelForCausalLM
    return kind.from_pretrained(name, config=config, dtype=dtype)


def config_of(shape: str, tiny: bool) -> Any:
    """A real model's family and dimensions, or just its family."""
    family, dimensions, others = SHAPES[shape]
    sizes = dict(zip(_DIMENSIONS.split(), SHAPES["llama-tiny"][1] if tiny else dimensions))
    usual = dict(tie_word_embeddings=True, max_position_embeddings=16384, bos_token_id=0, eos_token_id=0)
    return transformers.AutoConfig.for_model(family, **sizes | usual | others)


def make_random_model(folder: Path, tiny: bool, shape: str) -> None:
    """Random weights in a real model's shape, and a tokenizer of made-up words. Nothing is downloaded."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    config = config_of(shape, tiny)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = ["<eos>", *(f"w{i}" for i in range(1, config.vocab_size))]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="w1"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>").save_pretrained(folder)


def even_share(completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
    """GRPO's reward on every side: it costs nothing, and differs within a group."""
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def echo() -> str:
    """Our side's tool. Like the peers', it costs nothing."""
    return "done"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
