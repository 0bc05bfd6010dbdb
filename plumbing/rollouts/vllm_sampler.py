"""vLLM in place of our engine: in each rank's own process, with no server. It gets the weights for each rollout."""

import contextlib
import copy
import datetime
import gc
import hashlib
import importlib.util
import itertools
import os
import re
import tempfile
import warnings
import weakref
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

import common
from fastpath.decoding import Draws, HasEnded
from plumbing import disk, launch, models
from plumbing.console import UserError, say
from plumbing.launch import ending
from plumbing.models import adapters, host_memory, memory, sampling, token_rows

_STEPS = 8  # of decoding, between two looks for stop strings and for new turns
_TRIAL_PROMPT, _TRIAL_TOKENS = 144, 32  # the prompt fills a block of the prefix cache
_TRIAL_GAP = {torch.float32: 0.01, torch.bfloat16: 0.5}  # nats a token, at a temperature of 1
_VARIABLES = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_LOGGING_LEVEL": "CRITICAL"}
_VARIABLES |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}
_WAIT_FOR_OTHERS = 60.0  # seconds
_Turn = tuple[list[int], int, int, bool]  # its context, its limit, its seed, and whether it has stop strings
_engines: weakref.WeakKeyDictionary[common.Policy, "_Engine"] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Sizes:
    ranks: int  # that share an engine
    cache_gib: float | None
    max_length: int
    batch_size: int  # the most episodes in a rollout, over all ranks
    bytes_to_come: int  # free as the engine starts, and then taken


def check(ranks: int, weights: models.ModelArgs | None) -> None:
    if dist.get_world_size() % ranks:
        raise UserError(f"--sampler-ranks {ranks} must divide the number of ranks, {dist.get_world_size()}")
    if weights and weights.quantize:
        raise UserError("--sampler vllm would hold a copy of the weights that is not quantised: leave out --quantize")
    if weights and weights.lora_experts:
        raise UserError("--sampler vllm is not sent the adapters of fused experts: leave out that, or --lora-experts")
    if importlib.util.find_spec("vllm") is None:
        raise UserError("--sampler vllm needs vLLM: pip install vllm==0.32.0, in an environment of its own")


def _describe(error: BaseException, what: str) -> str:
    reason = " ".join(f"{type(error).__name__}: {error}".split())[:400]
    change = (
        "Lower --cache-gib" if "out of memory" in reason.lower() else "If its cache is too small, raise --cache-gib"
    )
    advice = f"{change}. VLLM_LOGGING_LEVEL=INFO shows its log"
    return f"vLLM failed {what} on rank {dist.get_rank()} ({reason}). {advice}"


def _unless_soon_over(message: str) -> Any:
    return ending.exit_after(_WAIT_FOR_OTHERS, f"error: {message}. Other ranks are stuck, so nothing more is saved")


@contextlib.contextmanager
def _on_all_ranks(what: str) -> Iterator[None]:
    """If vLLM fails on any rank, all raise. One that is stuck in vLLM's own collective cannot, so then all exit."""
    with contextlib.ExitStack() as waiting, launch.together():
        try:
            yield
        except Exception as error:
            message = str(error) if isinstance(error, UserError) else _describe(error, what)
            waiting.callback(_unless_soon_over(message).cancel)
            raise UserError(message) from None


def _weights(lm: Any, dtype: torch.dtype, scale: float = 1.0) -> Iterator[tuple[str, Tensor]]:
    """As a checkpoint names them, with adapters merged. One block is whole at a time. Every rank must take all."""
    rows = {f"{name}.weight": layer for name, layer in lm.named_modules() if hasattr(layer, token_rows.NAME)}
    stored = [
        (name, tensor) for name, tensor in lm.state_dict().items() if not re.search(r"\.(lora_|token_rows)", name)
    ]
    for _, block in itertools.groupby(stored, lambda item: re.findall(r"^.*?\.\d+\.", item[0]) or item[0]):
        whole = {}
        for name, tensor in block:
            tensor = memory.full_tensor(tensor.to(dtype) if tensor.is_floating_point() else tensor)
            if name.endswith(".base_layer.weight"):
                layer = lm.get_submodule(name.removesuffix(".base_layer.weight"))
                tensor = (tensor + adapters.update_of(layer, memory.full_tensor)).to(dtype)
            if name in rows:
                tensor = tensor.index_add(
                    0, rows[name].token_ids, memory.full_tensor(rows[name].token_rows.detach().to(dtype))
                )
            whole[name.replace(".base_layer.", ".")] = tensor * scale if scale != 1 and tensor.dim() > 1 else tensor
        yield from revert_weight_conversion(lm, whole).items()


def _forget_expert_kernels(model: torch.nn.Module) -> None:
    """On a CPU, vLLM 0.32 packs the experts' weights only as it makes their kernel, and so not after a reload."""
    for method in (getattr(layer, "quant_method", None) for layer in model.modules()):
        if method and hasattr(method, "moe_kernel"):
            method.moe_kernel = None


def _cache_bytes(policy: common.Policy, dtype: torch.dtype, sizes: Sizes) -> int:
    """vLLM sizes its cache once. So what is free must leave out its own weights, and Adam's state, which may follow."""
    own = sum(weight.numel() for weight in policy.lm.parameters()) * dtype.itemsize // sizes.ranks
    return min(launch.gather(sampling.budget(sizes.cache_gib, launch.device(), reserved=own + sizes.bytes_to_come)))


def _folder_for(config: Any) -> str:
    """The same for the same config, since vLLM's cache of compiled code goes by it."""
    name = hashlib.sha256(config.to_json_string().encode()).hexdigest()[:16]
    folder = Path(disk.cache_folder() or tempfile.mkdtemp(), "vllm", name)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as own:  # other ranks write it too
        config.save_pretrained(own)
        Path(own, "config.json").replace(folder / "config.json")
    return str(folder)


class _Engine:
    def __init__(self, policy: common.Policy, args: models.ModelArgs, sizes: Sizes, episodes: int) -> None:
        self.max_length, ranks = sizes.max_length, sizes.ranks
        is_one_machine = host_memory.ranks_here() == dist.get_world_size()
        for name, value in (_VARIABLES | ({"VLLM_HOST_IP": "127.0.0.1"} if is_one_machine else {})).items():
            os.environ.setdefault(name, value)
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        self.dtype, self.ranks, self.trains = args.dtype, ranks, any(p.requires_grad for p in policy.parameters())
        patience = datetime.timedelta(days=20)  # a rank may wait for another's tool
        self.group = dist.new_subgroups(ranks, timeout=patience, backend="gloo")[0] if ranks > 1 else None
        config, on_gpu = copy.deepcopy(policy.lm.config), launch.device().type == "cuda"
        config.architectures, cache = [type(policy.lm).__name__], _cache_bytes(policy, args.dtype, sizes)
        # On a CPU a seeded request fails if its prompt is split. And a hybrid's prefix cache needs such splits.
        on_cpu = dict(
            enable_chunked_prefill=False, enable_prefix_caching=not policy.lm._is_stateful, enforce_eager=True
        )
        say(f"starting vLLM, with {cache / 2**30:.3g} GiB of cache on each rank")
        if not (on_gpu or on_cpu["enable_prefix_caching"]):
            say("on a CPU this model gets no prefix cache, so vLLM computes each turn's whole context")
        # A hybrid needs a block of state for each, or vLLM will not start.
        most = max(*launch.gather(episodes), -(-sizes.batch_size // dist.get_world_size()))
        with _on_all_ranks("to start"), warnings.catch_warnings(action="ignore"):
            import vllm.distributed

            if not _engines:  # a mixture of experts needs other groups than the model before it had
                vllm.distributed.destroy_model_parallel()
            self.llm = vllm.LLM(
                _folder_for(config),
                max_num_seqs=min(most * ranks, 1024),
                load_format="dummy",  # so a weight that we failed to send is wrong, and the trial shows it
                skip_tokenizer_init=True,
                generation_config="vllm",  # nothing of the checkpoint's
                logprobs_mode="processed_logprobs",  # at our temperature
                dtype=str(args.dtype).removeprefix("torch."),
                seed=torch.initial_seed(),  # it seeds torch again
                max_model_len=self.max_length,
                trust_remote_code=args.trust_remote_code,
                language_model_only=True,
                distributed_executor_backend="external_launcher" if dist.get_world_size() > 1 else "uni",
                tensor_parallel_size=ranks,
                disable_custom_all_reduce=True,  # it cannot share the memory of torch's expandable segments
                kv_cache_memory_bytes=cache,
                gpu_memory_utilization=0.01,  # beside the line above, only the share that must be free at the start
                enable_sleep_mode=on_gpu and self.trains,
                use_tqdm_on_load=False,
                **({} if on_gpu else on_cpu),
            )
        gc.unfreeze()  # vLLM has frozen every object, and a policy that is done with must still be freed
        # Its own shutdown, which also runs if it is collected, destroys our process group. So only its memory goes now.
        ending.at_the_end.append(self.llm.llm_engine.engine_core.shutdown)
        weakref.finalize(policy, self.llm.collective_rpc, "shutdown").atexit = False

    def load(self, policy: common.Policy, scale: float = 1.0) -> None:
        """The cache wakes last, so that the block that is being sent has its memory."""
        weights = _weights(policy.lm, self.dtype, scale)
        with _on_all_ranks("to take the weights"):
            try:
                torch.cuda.empty_cache()
                if is_asleep := self.llm.llm_engine.is_sleeping():
                    self.llm.wake_up(tags=["weights"])
                if launch.device().type == "cpu":
                    self.llm.apply_model(_forget_expert_kernels)
                self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
            finally:
                for _ in weights:  # after a failure too, since the other ranks wait for our shards
                    pass
            torch.cuda.empty_cache()
            if is_asleep:
                self.llm.wake_up(tags=["kv_cache"])
            if not self.llm.reset_prefix_cache():
                raise RuntimeError("its prefix cache still holds keys from the weights before")

    def _gap(self, policy: common.Policy, prompt: np.ndarray, temperature: float) -> float:
        """Between the engine's log-probs of a sample and the trainer's: the largest mean of any rank."""
        new = min(_TRIAL_TOKENS, self.max_length // 2)
        prompt = np.resize(prompt, min(_TRIAL_PROMPT, self.max_length - new))
        with _on_all_ranks("at its first sample"), Sampler(self, Draws(np.zeros((1, 4)), temperature, []), 1) as trial:
            trial.add(0, prompt, new)
            while not (turns := trial.step()):
                pass
        example = common.Example(prompt, (turns[0][0].astype(np.int32),))
        logprobs = policy(common.pack([example], policy.packed, launch.device(), temperature)).logprobs
        return float(np.max(launch.gather(np.abs(logprobs.cpu().numpy() - turns[0][1]).mean())))

    def prove(self, policy: common.Policy, prompt: np.ndarray, temperature: float) -> None:
        """Fill the engine with other weights. After a reload, no trace of those may show."""
        self.load(policy, scale=0.5)
        stale = self._gap(policy, prompt, temperature)
        with _on_all_ranks("to sleep"):
            self.sleep()
        with adapters.disturbed(policy):
            self.load(policy)
            gap = self._gap(policy, prompt, temperature)
        with _on_all_ranks("to sleep"):
            self.sleep()
        found = (
            f"vLLM's log-probs are {gap:.2g} nats a token from ours after a reload, and {stale:.2g} with other weights"
        )
        if not gap <= min(_TRIAL_GAP[self.dtype] * max(1, 1 / temperature), stale / 2):
            raise UserError(f"{found}. So it does not follow this model: leave out --sampler vllm")
        say(found)

    def sleep(self) -> None:
        """Level 2 drops the weights and the cache. A policy that does not train keeps them."""
        if self.trains:
            try:
                self.llm.sleep(level=2)
            except Exception as error:
                raise UserError(_describe(error, "to give back its memory")) from None


class Sampler(contextlib.AbstractContextManager["Sampler"]):
    """As `decoding.Engine`. Ranks that share an engine swap their new turns at each step, and all decode all."""

    runs_beside_tools = True

    def __init__(self, engine: _Engine, draws: Draws, places: int) -> None:
        self._engine, self._draws, self._rank = engine, draws, dist.get_rank()
        self._rows: dict[int, tuple[list[int], int]] = {}  # the prompt and the limit
        self._new: dict[int, _Turn] = {}
        self._open: dict[str, tuple[int, int, np.ndarray, list[int], list[float]]] = {}
        self._endings: dict[int, HasEnded | None] = {}  # of this rank's turns
        self._ended: list[str] = []  # those that they have ended, which the other ranks do not know yet
        self._is_done = self._all_are_done = False
        self._fault = ""
        self.steps, self.places = 0, places

    @property
    def has_work(self) -> bool:
        return bool(self._new or self._open)

    def add(self, number: int, prompt: np.ndarray, limit: int) -> None:
        self._rows[number] = prompt.tolist(), limit
        self.extend(number, [])

    def extend(
        self, number: int, ids: Sequence[int], most: int | None = None, has_ended: HasEnded | None = None
    ) -> None:
        (prompt, limit), episode = self._rows[number], zlib.crc32(self._draws.uniforms[number, :4].tobytes())
        seed, self._endings[number] = zlib.crc32(f"{episode} {len(ids)}".encode()), has_ended
        self._new[number] = [*prompt, *ids], min(limit - len(ids), most or limit), seed, has_ended is not None

    def release(self, number: int) -> None:
        del self._rows[number]
        self._new.pop(number, None)

    def _swap(self) -> list[tuple[int, dict[int, _Turn], list[str]]]:
        states: list[Any] = [(self._rank, self._new, self._ended, self._is_done, self._fault)] * self._engine.ranks
        if self._engine.group:
            dist.all_gather_object(states, states[0], self._engine.group)
        self._new, self._ended, self._all_are_done = {}, [], all(is_done for *_, is_done, _ in states)
        for fault in filter(None, (fault for *_, fault in states)):
            self._all_are_done = True
            raise UserError(fault)
        return [state[:3] for state in states]

    def _begin(self, rank: int, number: int, context: list[int], limit: int, seed: int, is_watched: bool) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        params = SamplingParams(
            temperature=self._draws.temperature,
            top_k=self._draws.top_k or 0,
            top_p=self._draws.top_p or 1.0,
            seed=seed,
            max_tokens=limit,
            stop_token_ids=list(self._draws.stop_ids),
            ignore_eos=True,  # ours are the only stops
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA if is_watched else RequestOutputKind.FINAL_ONLY,
        )
        name = f"{rank} {number} {len(context)}"
        self._open[name] = rank, number, np.array(context[-8:]), [], []
        self._engine.llm.llm_engine.add_request(name, {"prompt_token_ids": context}, params)

    def _decode(self) -> list[str]:
        """Returns the requests that have ended by themselves."""
        ended = []
        for output in self._engine.llm.llm_engine.step():
            (*_, ids, logprobs), (new,) = self._open[output.request_id], output.outputs
            ids += new.token_ids
            logprobs += [each[token].logprob for token, each in zip(new.token_ids, new.logprobs or (), strict=True)]
            ended += [output.request_id] * output.finished
        self.steps += 1
        return ended

    def _has_ended(self, rank: int, number: int, before: np.ndarray, ids: list[int], _: Any) -> bool:
        """At a stop string, or since nothing waits for it."""
        if rank != self._rank or number not in self._rows:
            return rank == self._rank
        has_ended = self._endings[number]
        return bool(has_ended and ids and has_ended(before, np.array(ids)))

    def step(self) -> dict[int, np.ndarray]:
        """This rank's turns that ended. vLLM gives no entropy, so its unbiased estimate, -log p, stands in for it."""
        swapped = self._swap()
        ended = [name for *_, names in swapped for name in names]
        try:
            for name in ended:  # of several, vLLM frees each rank's in another order
                self._engine.llm.llm_engine.abort_request([name])
            for rank, turns, _ in swapped:
                for number, turn in turns.items():
                    self._begin(rank, number, *turn)
            for _ in range(_STEPS if len(self._open) > len(ended) else 0):
                if by_themselves := self._decode():
                    ended += by_themselves
                    break
        except Exception as error:
            self._fault = _describe(error, "while sampling")
            with contextlib.ExitStack() as waiting:
                waiting.callback(_unless_soon_over(self._fault).cancel)
                self._swap()
        finished = [self._open.pop(name) for name in ended]
        self._ended = [name for name, request in self._open.items() if self._has_ended(*request)]
        own = [(number, ids, np.array(logprobs)) for rank, number, _, ids, logprobs in finished if rank == self._rank]
        return {number: np.array([ids, logprobs, -logprobs], np.float32) for number, ids, logprobs in own}

    def __exit__(self, kind: Any, *_: Any) -> None:
        """This rank is part of the others' engine until they are done too, even if its own environment has failed."""
        self._new, self._is_done = {}, True
        while not self._all_are_done and (kind is None or issubclass(kind, Exception)):
            self.step()
        for name in () if self._fault else self._open:
            self._engine.llm.llm_engine.abort_request([name])


@contextlib.contextmanager
def sampler(
    policy: common.Policy, weights: models.ModelArgs, sizes: Sizes, draws: Draws, episodes: int, prompt: np.ndarray
) -> Iterator[Sampler]:
    """For so many `episodes`. `prompt` is any, for the trial at start-up. Every rank must call this."""
    if (engine := _engines.get(policy)) is None:
        engine = _engines[policy] = _Engine(policy, weights, sizes, episodes)
        engine.prove(policy, prompt, draws.temperature or 1.0)
    if engine.trains:
        engine.load(policy)
    with Sampler(engine, draws, episodes) as own:
        yield own
    engine.sleep()
