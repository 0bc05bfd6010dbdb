"""Peak memory on each device, simulated: the scripts' own steps run on meta tensors, and live storage is counted.

python -m benchmarks.memory            the table in docs/results.md; needs no GPU and no download
python -m benchmarks.memory --check    the simulation against a real process's memory, on a small model (Linux)
"""

import contextlib
import importlib
import io
import multiprocessing
import os
import re
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock, patch

import numpy as np
import torch
import torch.distributed as dist
import transformers
import tyro
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.driving import drive
from fastpath.paths import Paths
from plumbing import launch, models, rewards, rollouts
from plumbing.chat import templates
from plumbing.models import adapters, probe, quantize
from plumbing.sampling import own_engine
from plumbing.storage import model_names

_META = torch.device("meta")
_DIMENSIONS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
MODELS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "Llama-2-7B": ("llama", (32000, 4096, 11008, 32, 32), {}),
    "Pythia-1B": ("gpt_neox", (50304, 2048, 8192, 16, 8), {}),
    "DeepSeekMath-7B": ("llama", (102400, 4096, 11008, 30, 32), {}),
    "distilgpt2": ("gpt2", (50257, 768, 3072, 6, 12), {"activation_function": "gelu_pytorch_tanh"}),
}


@dataclass(frozen=True)
class Row:
    script: str
    model: str
    ranks: int
    flags: str
    per_rank: int  # examples: enough for two full micro-batches and, in PPO, more than one full sampling group
    prompt: int = 512
    response: int = 256


_CUDA_DEFAULTS = "--precision bf16 --micro-batch-tokens 4096"
_LORA, _RECOMPUTE = "--lora-rank 16", "--activation-checkpointing"
_GROUPS = f"--reward {Path(__file__).parent.parent}/examples/calculator.py:correct --group-size 8"
_ROWS = (
    Row("sft", "Llama-2-7B", 1, _LORA, 10),
    Row("sft", "Llama-2-7B", 1, f"{_LORA} {_RECOMPUTE}", 10),
    Row("sft", "Llama-2-7B", 1, f"{_LORA} --quantize 4bit {_RECOMPUTE}", 10),
    Row("dpo", "Llama-2-7B", 8, _RECOMPUTE, 8),
    Row("ppo", "Pythia-1B", 1, "--reward Pythia-1B --critic separate", 64, response=53),
    Row("ppo", "Llama-2-7B", 1, f"--reward Llama-2-7B {_LORA} --quantize 4bit {_RECOMPUTE}", 15),
    Row("ppo", "Llama-2-7B", 8, f"--reward Llama-2-7B --critic separate {_RECOMPUTE}", 15),
    Row("grpo", "DeepSeekMath-7B", 1, f"{_GROUPS} {_LORA} {_RECOMPUTE}", 1, response=1024),
    Row("grpo", "DeepSeekMath-7B", 8, f"{_GROUPS} {_RECOMPUTE}", 1, response=1024),
)
_SMALL = "--precision fp32 --micro-batch-tokens 512"
_CHECKS = (
    Row("sft", "distilgpt2", 1, _SMALL, 2, prompt=128, response=128),
    Row("dpo", "distilgpt2", 1, f"{_SMALL} {_LORA} {_RECOMPUTE}", 1, prompt=128, response=192),
    Row("ppo", "distilgpt2", 1, f"{_SMALL} {_LORA} --reward distilgpt2", 4, prompt=112, response=16),
    Row("ppo", "distilgpt2", 1, f"{_SMALL} {_LORA} --reward distilgpt2 --quantize 4bit", 4, prompt=112, response=16),
)


class LiveBytes(TorchDispatchMode):
    """The size of the storages that operators have made inside this mode and that are still alive, and its peak."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._sizes: dict[int, int] = {}
        self._paused = False

    def _record(self, key: int, size: int) -> None:
        self.now += size - self._sizes.get(key, 0)
        self._sizes[key], self.peak = size, max(self.peak, self.now)

    def _forget(self, key: int) -> None:
        self.now -= self._sizes.pop(key)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operators on this rank's shards
        result = func(*args, **kwargs or {})
        if self._paused or func.is_view:
            return result
        inputs = {id(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, Tensor)):
            if id(storage) not in inputs and id(storage) not in self._sizes:
                weakref.finalize(storage, self._forget, id(storage))
                self._record(id(storage), storage.nbytes())
        return result

    def uncounted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            before, self._paused = self._paused, True
            try:
                return function(*args, **kwargs)
            finally:
                self._paused = before

        return call

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """FSDP frees and regrows a storage without an operator. DTensor tries operators on whole-sized fakes."""
        resize, infer = torch.UntypedStorage.resize_, "_propagate_tensor_meta_non_cached"

        def counted_resize(storage: torch.UntypedStorage, size: int) -> Any:
            if id(storage) in self._sizes:
                self._record(id(storage), size)
            return resize(storage, size)

        with (
            patch.object(torch.UntypedStorage, "resize_", counted_resize),
            patch.object(ShardingPropagator, infer, self.uncounted(getattr(ShardingPropagator, infer))),
            self,
        ):
            yield


def _on_host(name: str, classifier: bool, device: torch.device = _META) -> Any:
    """Stored in fp16, so placing it makes a new tensor of each weight, as moving one to a GPU does."""
    family, dimensions, others = MODELS[name]
    config = transformers.AutoConfig.for_model(family, **dict(zip(_DIMENSIONS, dimensions)), **others, num_labels=1)
    kind = transformers.AutoModelForSequenceClassification if classifier else transformers.AutoModelForCausalLM
    with device:
        return kind.from_config(config, dtype=torch.float16).eval()


class _Shapes(TorchDispatchMode):
    """Answers host reads with zeros, and remembers the layouts that meta kernels give, since most are slow Python."""

    def __init__(self) -> None:
        super().__init__()
        self._layouts: dict[str, tuple[Any, ...]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return False
        if func is torch.ops.aten._to_copy.default and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            return torch.from_numpy(np.zeros(args[0].shape)).to(args[0].dtype)
        if func.is_view or func._schema.is_mutable or not args or not isinstance(args[0], Tensor):
            return func(*args, **kwargs or {})
        described = [(x.shape, x.stride(), x.dtype, x.is_meta) if isinstance(x, Tensor) else x for x in args]
        if layout := self._layouts.get(key := repr((id(func), described, kwargs))):
            return torch.empty_strided(*layout[:2], dtype=layout[2], device=_META)
        result = func(*args, **kwargs or {})
        if type(result) is Tensor and result.is_meta and result.untyped_storage() is not args[0].untyped_storage():
            self._layouts[key] = (result.shape, result.stride(), result.dtype)
        return result


@contextlib.contextmanager
def _meta_as_gpu() -> Iterator[None]:
    """Let FSDP and the optimizer accept the meta device. Tokens read as 0, so every response has its full length.

    The cache is whole from the first decode step, so the others are left out.
    """
    decode, started = own_engine.OwnEngine._decode, weakref.WeakSet[Any]()

    def first_only(engine: Any, size: int, longest: int, pieces: Any) -> None:
        if pieces or engine not in started:
            started.add(engine)
            decode(engine, size, longest, pieces)

    fsdp = "torch.distributed.fsdp._fully_shard"
    with (
        patch.object(torch, "meta", torch.cpu, create=True),  # streams and events that do nothing
        patch(f"{fsdp}._fully_shard._get_device_from_mesh", lambda _: _META),
        patch(f"{fsdp}._fsdp_param_group.FSDPParamGroup._validate_no_meta_params", lambda _: None),
        patch("torch.optim.adam._device_dtype_check_for_fused", lambda _: None),
        patch("torch.nn.utils.clip_grad._device_has_foreach_support", lambda _: True),
        patch.object(own_engine.OwnEngine, "_decode", first_only),
        patch.object(rollouts.Sampler, "check_gap", lambda *_: None),
        _Shapes(),
    ):
        yield


def _fast_paths(model: Any, *_: Any) -> str:
    """What the start-up check chooses on a GPU, less the CUDA graph. The measured process has only a CPU."""
    is_meta = next(model.parameters()).is_meta
    model.take(Paths("varlen", "chunks", "ragged") if is_meta else Paths("sdpa", "chunks", "even"))
    return "fast path"


def _two_steps(row: Row, build: Callable[[str, bool], Any], device: torch.device, loaded: Callable[[], None]) -> None:
    """The script's own `main`, with stand-ins for files, text and the other ranks' scores."""
    count, length, samples = row.per_rank * row.ranks, row.prompt + row.response, row.script in ("ppo", "grpo")
    own = f"--cache-gib 4 --ppo-epochs 1 --max-new-tokens {row.response} --kl-coef 0.05" if samples else ""
    words = f"--model {row.model} --no-train-template-tokens {_CUDA_DEFAULTS} {own} {row.flags}".split()
    args = launch.parse(importlib.import_module(row.script).Args, ["--data", "-", *words])
    ids = np.random.default_rng(0).integers(3, 100, (count, length))
    answers, record = 0 if samples else 1 if row.script == "sft" else 2, {"prompt": "", "answer": 0}
    rows = [dict(prompt=x[: row.prompt], answers=[x[row.prompt :]] * answers, targets=[], record=record) for x in ids]
    tokenizer = MagicMock(model_max_length=length, get_vocab=dict, decode=lambda *_, **__: "")
    chat_format = MagicMock(templates.ChatFormat, tokenizer=tokenizer, stop_ids=[2], has_new_tokens=False)
    all_scores = dict.fromkeys(range(count * getattr(args, "group_size", 1)), 0.0)

    def load_policy(*given: Any, load: Any = models.load_policy, **options: Any) -> Any:
        with device:  # for a value head
            return load(*given, **options)

    def load_reward(named: rewards.Reward, *_: Any) -> rewards.Reward:
        if named.source is None:
            return named
        model = rewards.Classifier(build(named.name, True), None, reads_last_token=True)
        quantize.mark(model.lm, args.weights.quantize, named.name)
        _fast_paths(model)
        return replace(named, model=model, encoder=chat_format, mean=0.0)

    with (
        patch.object(models.loading, "load_weights", lambda source, scores, *_: (build(source.name, scores), set())),
        patch.object(model_names, "_on_the_hub", lambda *_: None),  # the models' names are not the hub's
        patch.multiple(models, check=lambda *_: None, load_policy=load_policy),
        patch.object(models.spec, "load_chat_format", lambda *_: chat_format),
        patch.object(models, "fit_length", lambda *_: length),
        patch.object(rewards.loading, "_check_model", lambda *_: None),
        patch.object(launch, "device", lambda: device),
        patch.object(probe, "choose_paths", _fast_paths),
        patch.object(rewards.loading, "with_model", load_reward),
        patch.object(rewards.reading, "reward_model_ids", lambda *_, **__: ids[0].tolist()),
        patch.object(launch, "gather", lambda mine: [all_scores] if isinstance(mine, dict) else [mine] * row.ranks),
        patch.object(launch.ranks, "gather", lambda mine: [mine] * row.ranks),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        # Adam's state appears at the end of the first step.
        drive(row.script, words, [rows, rows], ready=lambda *_: loaded())


def simulate(row: Row) -> tuple[int, int]:
    """Rank 0's bytes once the models are loaded, and at the peak. There must be no process group yet."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=row.ranks)
    live, weights = LiveBytes(), []
    try:
        with _meta_as_gpu(), live.counting():
            _two_steps(row, live.uncounted(_on_host), _META, lambda: weights.append(live.now))
    finally:
        dist.destroy_process_group()
    return weights[0], live.peak


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _measure(row: Row) -> int:
    """Real tensors and no counter: how far this process's resident memory rises above the stored models."""
    device = launch.start(0)
    adapters.import_peft()
    quantize.import_bitsandbytes()
    kinds = (False, True) if row.script == "ppo" else (row.script == "reward",)
    built = {kind: _on_host(row.model, kind, device) for kind in kinds}
    stored = [parameter.data for model in built.values() for parameter in model.parameters()]
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = _resident("VmRSS")
    _two_steps(row, lambda _, classifier: built[classifier], device, lambda: None)
    del stored  # only now, or freeing them would hide growth
    return _resident("VmHWM") - before


def _main(check: bool = False, rows: tuple[int, ...] = ()) -> None:
    """Print a Markdown table.

    Args:
        check: Compare with measured memory.
        rows: Only these rows, counting from 1.
    """
    transformers.logging.set_verbosity_error()
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # in the measured process, glibc gives freed tensors back at once
    columns = "Simulated, MiB | Measured, MiB | Ratio" if check else "Weights, GiB | Peak, GiB"
    print(f"| Script | Model | Devices | Flags | {columns} |\n{'|---' * (5 + columns.count('|'))}|")
    for number, row in enumerate(_CHECKS if check else _ROWS, 1):
        if rows and number not in rows:
            continue
        weights, peak = simulate(row)
        if check:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                measured = fresh.submit(_measure, row).result()
            figures = f"{peak / 2**20:.0f} | {measured / 2**20:.0f} | {peak / measured:.2f}"
        else:
            figures = f"{weights / 2**30:.1f} | {peak / 2**30:.1f}"
        print(f"| {row.script} | {row.model} | {row.ranks} | `{row.flags}` | {figures} |", flush=True)


if __name__ == "__main__":
    tyro.cli(_main)
