"""The peer where there is no TRL: a plain padded transformers loop, with `generate` for PPO's rollouts.

It also holds what all sides of speed.py and gpu.py share, so it imports nothing of ours.
"""

import collections
import contextlib
import functools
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
import torch.nn.functional as F
import transformers
from torch import Tensor

Row = dict[str, Any]  # "prompt" ids, "answers" (lists of ids), their "targets" masks, and a prompt's source "record"
Result = dict[str, float]
REPLY = list(range(100, 116))  # ids
_DIMENSIONS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
_SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, bool]]] = {
    "Qwen3-0.6B": ("qwen3", (151936, 1024, 3072, 28, 16, 8, 128), {}),
    "Llama-3.2-1B": ("llama", (128256, 2048, 8192, 16, 32, 8, 64), {}),
    # For Qwen2's own class, transformers would replace the made-up tokenizer.
    "Qwen2.5-1.5B": ("llama", (151936, 1536, 8960, 28, 12, 2, 128), {"attention_bias": True}),
    "Llama-2-7B": ("llama", (32000, 4096, 11008, 32, 32, 32, 128), {"tie_word_embeddings": False}),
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


def adamw(job: Job, lms: Sequence[Any]) -> torch.optim.Optimizer:
    trained = [p for lm in lms for p in lm.parameters() if p.requires_grad]
    return torch.optim.AdamW(trained, job.lr, weight_decay=0, fused=True)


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
    """The stock transformers model, without dropout."""
    config = transformers.AutoConfig.from_pretrained(name)
    config.update({key: 0.0 for key in config.to_dict() if key.endswith(("dropout", "pdrop"))})
    kind = transformers.AutoModelForSequenceClassification if classifier else transformers.AutoModelForCausalLM
    return kind.from_pretrained(name, config=config, dtype=dtype)


def config_of(shape: str, tiny: bool) -> Any:
    """A real model's family and dimensions, or just its family."""
    family, dimensions, others = _SHAPES[shape]
    sizes = dict(zip(_DIMENSIONS, (1024, 32, 64, 2, 4, 2, 32) if tiny else dimensions))
    usual = dict(tie_word_embeddings=True, max_position_embeddings=16384, bos_token_id=0, eos_token_id=0)
    return transformers.AutoConfig.for_model(family, **sizes | usual | others)


def make_random_model(folder: Path, tiny: bool, shape: Any = "Llama-3.2-1B") -> None:
    """Random weights in a real model's shape, and a tokenizer of made-up words. Nothing is downloaded."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    config = config_of(shape, tiny) if isinstance(shape, str) else shape
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = ["<eos>", *(f"w{i}" for i in range(1, config.vocab_size))]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="w1"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>").save_pretrained(folder)


def _padded(rows: Sequence[list[int]], device: torch.device, side: str = "right") -> Tensor:
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_side=side).to(device)


def _inputs(rows: Sequence[Row], device: torch.device) -> tuple[dict[str, Tensor], Tensor]:
    """One sequence for each answer, padded on the right, and the mask of the positions that predict a target."""
    sequences = [row["prompt"] + answer for row in rows for answer in row["answers"]]
    targets = [[0] * len(row["prompt"]) + mask for row in rows for mask in row["targets"]]
    seen = _padded([[1] * len(sequence) for sequence in sequences], device)
    return {"input_ids": _padded(sequences, device), "attention_mask": seen}, _padded(targets, device)[:, 1:].bool()


def _logprobs(lm: Any, inputs: dict[str, Tensor], mask: Tensor) -> Tensor:
    logits = lm(**inputs, use_cache=False).logits[:, :-1][mask].float()
    picked = -F.cross_entropy(logits, inputs["input_ids"][:, 1:][mask], reduction="none")
    return picked.new_zeros(mask.shape).masked_scatter(mask, picked)


def _values(lm: Any, inputs: dict[str, Tensor]) -> Tensor:
    return lm.score(lm.base_model(**inputs, use_cache=False)[0])[..., 0].float()


def _scores(lm: Any, inputs: dict[str, Tensor]) -> Tensor:
    return _values(lm, inputs).gather(1, inputs["attention_mask"].sum(1, keepdim=True) - 1)[:, 0]


def _update(optimizer: torch.optim.Optimizer, loss_of: Callable[[Any], Tensor], parts: Sequence[Any]) -> Result:
    losses = []
    for part in parts:
        with torch.autocast("cuda", torch.bfloat16, enabled=torch.cuda.is_available()):
            loss = loss_of(part)
        loss.backward()
        losses.append(loss.detach())
    grad_norm = torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0, foreach=True)
    optimizer.step()
    optimizer.zero_grad()
    return {"loss": float(sum(losses)), "grad_norm": float(grad_norm)}


def _offline_step(job: Job, lms: Sequence[Any], optimizer: torch.optim.Optimizer, rows: list[Row]) -> Result:
    targets = sum(sum(row["targets"][0]) for row in rows)

    def loss_of(part: list[Row]) -> Tensor:
        inputs, mask = _inputs(part, lms[0].device)
        if job.stage == "sft":
            return -_logprobs(lms[0], inputs, mask).sum() / targets
        if job.stage == "reward":
            rewards = _scores(lms[0], inputs)
        else:
            reference = _logprobs(lms[1], inputs, mask)
            rewards = 0.1 * (_logprobs(lms[0], inputs, mask) - reference).sum(1)
        return -F.logsigmoid(rewards[0::2] - rewards[1::2]).sum() / len(rows)

    return _update(optimizer, loss_of, [rows[i : i + job.micro] for i in range(0, len(rows), job.micro)])


def generate(lm: Any, prompts: Sequence[list[int]], lengths: Sequence[int]) -> list[list[int]]:
    """Sample replies of exactly these lengths, in one batch."""
    ids, seen = (_padded(rows, lm.device, "left") for rows in (prompts, [[1] * len(prompt) for prompt in prompts]))
    ends = torch.tensor(lengths, device=lm.device) + ids.shape[1]
    criteria = transformers.StoppingCriteriaList([lambda so_far, *_, **__: so_far.shape[1] >= ends])
    lm.generation_config = transformers.GenerationConfig(do_sample=True, top_k=0, pad_token_id=0)
    output = lm.generate(ids, attention_mask=seen, stopping_criteria=criteria, max_new_tokens=max(lengths))
    return [reply[:length] for reply, length in zip(output[:, ids.shape[1] :].tolist(), lengths)]


def in_turns(
    turns: int, prompts: Sequence[list[int]], sample: Callable[[list[list[int]]], list[list[int]]]
) -> tuple[list[list[int]], list[list[int]]]:
    """In rounds, each on the whole context, as TRL's tool loop has it. Returns the ids, and which were sampled."""
    replies: list[list[int]] = [[] for _ in prompts]
    masks: list[list[int]] = [[] for _ in prompts]
    for turn in range(1, turns + 1):
        added = REPLY * (turn < turns)
        for reply, mask, ids in zip(replies, masks, sample([p + r for p, r in zip(prompts, replies)])):
            reply += ids + added
            mask += [1] * len(ids) + [0] * len(added)
    return replies, masks


def _sample_step(job: Job, lm: Any, rows: list[Row]) -> Result:
    sampled = 0
    for part in (rows[i : i + job.micro] for i in range(0, len(rows), job.micro)):
        sample = functools.partial(generate, lm, lengths=[len(row["answers"][0]) for row in part])
        sampled += sum(map(sum, in_turns(job.turns, [row["prompt"] for row in part], sample)[1]))
    return {"sampled": sampled}


def _episodes(job: Job, policy: Any, rows: list[Row]) -> tuple[list[list[int]], list[Any]]:
    """A reply to each row, and the micro-batches that hold them."""
    sample = functools.partial(generate, policy, lengths=[job.new_tokens] * len(rows))
    replies, masks = in_turns(job.turns, [row["prompt"] for row in rows], sample)
    episodes = [row | {"answers": [reply], "targets": [mask]} for row, reply, mask in zip(rows, replies, masks)]
    spans = [slice(i, i + job.micro) for i in range(0, len(rows), job.micro)]
    return replies, [(span, *_inputs(episodes[span], policy.device)) for span in spans]


@torch.no_grad()
def _rollout(job: Job, lms: Sequence[Any], rows: list[Row]) -> tuple[list[Any], Tensor, Tensor, Tensor]:
    """Micro-batches, and old log-probs, old values and advantages, each [episodes, new_tokens]."""
    policy, reference, critic, judge = lms
    _, parts = _episodes(job, policy, rows)
    logprobs, reference_logprobs = (
        torch.cat([_logprobs(lm, inputs, mask)[mask] for _, inputs, mask in parts]).view(len(rows), -1)
        for lm in (policy, reference)
    )
    values = torch.cat([_values(critic, inputs)[:, :-1][mask] for _, inputs, mask in parts]).view(len(rows), -1)
    rewards = -0.05 * (logprobs - reference_logprobs)
    rewards[:, -1] += torch.cat([_scores(judge, inputs) for _, inputs, _ in parts])
    advantages = rewards + F.pad(values[:, 1:], (0, 1)) - values
    for t in reversed(range(advantages.shape[1] - 1)):
        advantages[:, t] += 0.95 * advantages[:, t + 1]
    return parts, logprobs, values, advantages


def _ppo_step(job: Job, lms: Sequence[Any], optimizer: torch.optim.Optimizer, rows: list[Row]) -> Result:
    with torch.autocast("cuda", torch.bfloat16, enabled=torch.cuda.is_available()):
        parts, old_logprobs, old_values, advantages = _rollout(job, lms, rows)
    returns, advantages = advantages + old_values, (advantages - advantages.mean()) / (advantages.std() + 1e-8)

    def loss_of(part: Any) -> Tensor:
        span, inputs, mask = part
        ratios = (_logprobs(lms[0], inputs, mask)[mask].view(len(mask), -1) - old_logprobs[span]).exp()
        gains = torch.minimum(ratios * advantages[span], ratios.clamp(0.8, 1.2) * advantages[span])
        values = _values(lms[2], inputs)[:, :-1][mask].view(len(mask), -1)
        clipped = values.clamp(old_values[span] - 0.2, old_values[span] + 0.2)
        errors = torch.maximum((values - returns[span]) ** 2, (clipped - returns[span]) ** 2)
        return (0.05 * errors - gains).sum() / returns.numel()

    updates = [_update(optimizer, loss_of, parts) for _ in range(job.ppo_epochs)]
    return updates[0] | {"sampled": returns.numel()}


def even_share(completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
    """GRPO's reward on every side: it costs nothing, and differs within a group."""
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def echo() -> str:
    """Our side's tool. Like the peers', it costs nothing."""
    return "done"


def _grpo_step(job: Job, lms: Sequence[Any], optimizer: torch.optim.Optimizer, rows: list[Row]) -> Result:
    """One update, so the policy that sampled is the one that learns, and no pass is spent on old log-probs."""
    policy, reference = lms
    with torch.autocast("cuda", torch.bfloat16, enabled=torch.cuda.is_available()):
        replies, parts = _episodes(job, policy, [row for row in rows for _ in range(job.group_size)])
    scores = torch.tensor(even_share(replies), device=policy.device).view(len(rows), -1)
    advantages = ((scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-4)).view(-1, 1)
    sampled = len(replies) * job.new_tokens * job.turns

    def loss_of(part: Any) -> Tensor:
        span, inputs, mask = part
        logprobs, fixed = (_logprobs(lm, inputs, mask)[mask].view(len(mask), -1) for lm in (policy, reference))
        kl = (fixed - logprobs).expm1() - (fixed - logprobs)
        return (0.05 * kl - (logprobs - logprobs.detach()).exp() * advantages[span]).sum() / sampled

    return _update(optimizer, loss_of, parts) | {"sampled": sampled}


def measure(job: Job) -> Result:
    device, frozen = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    if job.stage == "sample":
        lm = load(job.model, False, frozen).to(device)
        return time_steps(job, lambda index: _sample_step(job, lm, job.batches[index]))
    lms = [load(job.classifier, True) if job.stage == "reward" else load(job.model)]
    if job.stage in ("dpo", "ppo", "grpo"):
        lms.append(load(job.model, False, frozen).requires_grad_(False))
    if job.stage == "ppo":
        lms += [load(job.classifier, True), load(job.classifier, True, frozen).requires_grad_(False)]
    lms = [lm.to(device) for lm in lms]
    optimizer = adamw(job, lms)
    warm_up(job, lms, optimizer)
    step = {"ppo": _ppo_step, "grpo": _grpo_step}.get(job.stage, _offline_step)
    return time_steps(job, lambda index: step(job, lms, optimizer, job.batches[index]))


if __name__ == "__main__":
    serve(measure)
