"""What a training script asks of its model flags: a tokenizer, data in its tokens, models to shard, and the export."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import nn

import common
from plumbing import data, export, flags, launch, models, runs
from plumbing.models import headroom, memory


class Loader:
    """It reads the script's `weights`, `inputs`, `memory`, `seed` and `batch_size`. Every rank must call each method.

    Making one refuses what can be refused with no weights in memory. Load the data before the models, since their
    fast paths are checked as far as its longest row.
    """

    def __init__(self, args: Any) -> None:
        self.weights: models.ModelArgs = args.weights
        self.inputs: data.DataArgs = args.inputs
        self.memory: memory.MemoryArgs = args.memory
        self._args = args
        self.tokenizer = models.load_tokenizer(self.weights, self.inputs.chat_template)
        models.check(self.weights)
        self.max_length = models.fit_length(self.weights, self.inputs.max_length)
        self.fsdp_options = memory.fsdp_options(self.memory, self.weights.dtype, launch.device())
        self.longest = 0  # tokens in a sequence
        self._largest: list[common.Example] = []  # of each data set that is trained on
        self._placed: list[Any] = []

    def expect(self, train: data.Dataset, held_out: data.Dataset, new_tokens: int = 0) -> None:
        self.longest = max(self.longest, train.longest + new_tokens, held_out.longest + new_tokens)
        self._largest.append(train.largest(new_tokens))

    def demonstrations(
        self, last_turn_only: bool = False, inputs: data.DataArgs | None = None
    ) -> tuple[data.Dataset, data.Dataset]:
        """To train on, and held out. Each has one continuation. `inputs` are the script's, unless given."""
        how = self.tokenizer, self.max_length, self._args.seed
        train, held_out = data.load(inputs or self.inputs, *how, answers=1, last_turn_only=last_turn_only, shared=True)
        self.expect(train, held_out)
        return train, held_out

    def pairs(self) -> tuple[data.Dataset, data.Dataset]:
        """To train on, and held out. Each has two continuations: the chosen one, then the rejected one."""
        train, held_out = data.load(
            self.inputs, self.tokenizer, self.max_length, self._args.seed, answers=2, shared=True
        )
        self.expect(train, held_out)
        return train, held_out

    def policy(self, value_head: bool = False) -> common.Policy:
        """On the host, until it is sharded."""
        self._policy = models.load_policy(self.weights, self.tokenizer, self.longest, value_head)
        return self._policy

    def require_alike(self, names: Iterable[str]) -> None:
        """Other models must be able to read what the policy does."""
        for weights in (replace(self.weights, model=name) for name in names):
            is_alike = models.load_tokenizer(weights).get_vocab() == self.tokenizer.get_vocab()
            name, own = weights.model, self.weights.model
            flags.require(is_alike, f"{name} has other tokens than {own}: give a model with the same")
            flags.require(
                not models.is_classifier(name, weights.trust_remote_code), f"{name} scores text, and cannot write it"
            )
            positions = models.fit_length(weights, None)
            flags.require(self.longest <= positions, f"{name} has only {positions} positions: set --max-length to that")

    def frozen(self, name: str | None = None) -> common.Policy:
        """The starting model again, or another with the same tokens."""
        weights = replace(self.weights, model=name or self.weights.model)
        self.require_alike([name] if name else [])
        known = None if name else self._policy.paths  # which spares a copy its own check
        return models.load_policy(weights, self.tokenizer, self.longest, frozen=True, paths=known)

    def without_adapters(self) -> models.WithoutAdapters | None:
        """Under LoRA, the starting model as a view of the policy, which takes no memory."""
        return models.WithoutAdapters(self._policy) if self.weights.lora_rank else None

    def scorer(self, head_gain: float) -> common.Scorer:
        """A new head is N(0, head_gain^2 / (hidden + 1))."""
        return models.load_scorer(self.weights, self.tokenizer, self.longest, head_gain=head_gain)

    def to_shard(self, model: nn.Module) -> Iterator[Any]:
        """Each block as it reaches the device, then the root. On one rank there may be nothing for FSDP to do."""
        self._placed.append(model)
        return memory.units(model, self.memory, self.weights.dtype, launch.device())

    def rehearse(self) -> None:
        """Once all models are sharded: on a GPU, find out now whether the largest micro-batch fits."""
        if self._args.max_steps == 0:
            return
        largest = max(self._largest, key=lambda example: example.num_tokens)
        found = headroom.rehearse(self._placed, largest, self._args.batch_size, self.weights.dtype, self.memory)
        for model in self._placed:
            model.micro_batch_tokens, model.stays_whole = found.micro_batch_tokens, model in found.stay_whole

    def export(self, model: common.Policy | common.Scorer, run: runs.Run, score_mean: float = 0.0) -> None:
        """Write OUT/model, which marks the run as finished."""
        run.end_step()
        export.save(model, self.weights, self.tokenizer, run.out, score_mean)
