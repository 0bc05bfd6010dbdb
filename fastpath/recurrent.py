"""Recurrent layers in a packed row. A block's mixer keeps the sequences apart, and all else sees the whole row.

A mixer is the module that holds a block's convolution, and perhaps a recurrent state. transformers gives them all one
interface to a cache, which `MixerCache` stands in for. So a prompt runs once, and its continuations start from its
state. Where a mixer's kernel takes packed rows, one call takes sequences of any lengths. Elsewhere a call takes a
batch of sequences of about one length.
"""

import collections
import functools
import inspect
import itertools
import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastpath import attention
from fastpath.transfer import indices_to_device

State = dict[str, Tensor]  # each is [sequences, ...]. An empty dictionary is a state of zeros.
_CHUNK = 64  # tokens. Kernels pad a sequence to about this anyway.
_CACHE_KEYWORDS = ("cache", "cache_params", "past_key_values")  # the last two are transformers 5.17's
_BOUNDS_KEYWORD = "cu_seq_lens_q"


class MixerCache:
    """This stands in for transformers' cache during one call of a mixer, on a batch with a sequence in each row."""

    def __init__(self, state: State, may_write_in_place: bool = False) -> None:
        """Writing in place lets a decode step take the convolution's quick kernel, and lets no gradient through."""
        self.state = dict(state)
        self._may_write_in_place = may_write_in_place

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.state.get(f"conv {state_idx}")

    def update_conv_state(self, new: Tensor, layer_idx: int, conv_kernel_size: int, state_idx: int = 0) -> Tensor:
        before = self.get_conv_state(layer_idx, state_idx)
        inputs = F.pad(new, (conv_kernel_size, 0)) if before is None else torch.cat([before, new], -1)
        self.state[f"conv {state_idx}"] = inputs[..., -conv_kernel_size:]
        return inputs

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.state.get(f"recurrent {state_idx}")

    def update_recurrent_state(self, new: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.state[f"recurrent {state_idx}"] = new
        return new

    def is_recording_past(self, layer_idx: int) -> bool:
        return not self._may_write_in_place

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        pass

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    # transformers 5.17 has no methods to read a state with, and uses the next two.

    def has_previous_state(self, layer_idx: int, state_idx: int = 0) -> bool:
        return f"conv {state_idx}" in self.state

    @property
    def layers(self) -> dict[int, types.SimpleNamespace]:
        convolutions = range(sum(name.startswith("conv") for name in self.state))
        layer = types.SimpleNamespace(
            record_past=self.is_recording_past(0),
            conv_states=[self.get_conv_state(0, number) for number in convolutions],
            recurrent_states=[self.get_recurrent_state(0)],
        )
        return collections.defaultdict(lambda: layer)


class _PackedMixerCache(MixerCache):
    """This is the mixer's cache for one packed row, in which a gap comes before each sequence:

        row      gap  How are you  gap  Hi
        bounds   0    4            7    11  12

    The convolution runs over the whole row, so each gap is given the inputs that came before its sequence. To the
    recurrent kernel a gap is one more sequence, whose output and state are dropped.
    """

    def __init__(self, state: State, bounds: Tensor) -> None:
        super().__init__(state)
        self._starts = bounds[1::2, None]
        self._ends = bounds[2::2, None]

    def update_conv_state(self, new: Tensor, layer_idx: int, conv_kernel_size: int, state_idx: int = 0) -> Tensor:
        behind = torch.arange(-conv_kernel_size, 0, device=new.device)
        gaps = (self._starts + behind).flatten()
        before = self.get_conv_state(layer_idx, state_idx)  # [sequences, channels, kernel]
        tokens = new[0].T  # [row, channels]
        if before is None:
            tokens = tokens.index_fill(0, gaps, 0)
        else:
            tokens = tokens.index_copy(0, gaps, before.mT.flatten(0, 1))
        self.state[f"conv {state_idx}"] = tokens[self._ends + behind].mT
        return tokens.T[None]

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        before = super().get_recurrent_state(layer_idx, state_idx)
        return None if before is None else before.repeat_interleave(2, 0)

    def update_recurrent_state(self, new: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        if len(new) != 2 * len(self._starts):
            raise NotImplementedError("its kernel does not take packed rows")
        super().update_recurrent_state(new[1::2], layer_idx, state_idx)
        return new


@dataclass(frozen=True)
class Mixer:
    """A recurrent layer, as a layout calls it."""

    module: nn.Module
    gap: int | None  # the tokens before each sequence in a packed row, or None if its kernel takes no packed rows
    cache_keyword: str
    reads_bounds: bool

    def __call__(self, hidden: Tensor, cache: MixerCache, bounds: Tensor | None = None) -> Tensor:
        """`bounds` are where the sequences of a packed row begin and end."""
        options: dict[str, MixerCache | Tensor] = {self.cache_keyword: cache}
        if bounds is not None and self.reads_bounds:
            options[_BOUNDS_KEYWORD] = bounds
        return type(self.module).forward(self.module, hidden, **options)


def _cache_keyword(module: nn.Module) -> str:
    """Return the name under which the module's forward takes a cache, or "" if it takes none."""
    parameters = inspect.signature(type(module).forward).parameters
    return next((name for name in _CACHE_KEYWORDS if name in parameters), "")


def reads_bounds(module: nn.Module) -> bool:
    """Does this mixer hand a packed row's bounds to its recurrent kernel?"""
    return _BOUNDS_KEYWORD in inspect.getsource(type(module).forward)


def _convolutions(module: nn.Module) -> list[nn.Conv1d]:
    return [child for child in module.children() if isinstance(child, nn.Conv1d)]


def mixers(lm: nn.Module) -> list[nn.Module]:
    """Return the model's recurrent layers that take transformers' usual cache."""
    holders = filter(_convolutions, lm.modules())
    return [module for module in holders if _cache_keyword(module)]


@torch.compiler.disable  # the number of calls changes with every batch
def _forward(mixer: Mixer, hidden_states: Tensor, *args: Any, **options: Any) -> Tensor:
    layout = attention.current_layout.get()
    if layout is None:
        return type(mixer.module).forward(mixer.module, hidden_states, *args, **options)
    return layout.mix(mixer, hidden_states[0])[None]


def use_layouts(lm: nn.Module, packs: bool) -> None:
    """Make the model's mixers follow the current layout. A call with no layout runs as before."""
    modules = mixers(lm)
    widest = max((conv.kernel_size[0] for module in modules for conv in _convolutions(module)), default=0)
    for module in modules:
        gap = widest if packs else None
        mixer = Mixer(module, gap, _cache_keyword(module), reads_bounds=packs and reads_bounds(module))
        module.forward = functools.partial(_forward, mixer)


@dataclass(frozen=True)
class Span:
    """A sequence's tokens in the row."""

    start: int
    length: int
    state: int = 0  # which of the caller's states the sequence starts from


class MixerCall:
    """One call of a mixer on some sequences: packed with a `gap` before each, or else as a padded batch."""

    def __init__(self, spans: Sequence[Span], gap: int | None, device: torch.device, min_width: int = 1) -> None:
        self._is_packed = gap is not None
        self._sequences = len(spans)
        width = max(min_width, *(span.length for span in spans))
        places = []  # for each input of the call, its index in the row
        is_token = []
        sizes = []  # of each gap and each sequence, in turn
        for span in spans:
            offsets = np.arange(width) if gap is None else np.arange(-gap, span.length)
            # A gap repeats its sequence's first token, and padding repeats the last.
            places.append(span.start + offsets.clip(0, span.length - 1))
            is_token.append((offsets >= 0) & (offsets < span.length))
            sizes += [gap or 0, span.length]
        self.places = np.concatenate(places)
        self.is_token = np.concatenate(is_token)
        bounds = np.cumsum([0, *sizes])
        index = indices_to_device({"bounds": bounds, "states": [span.state for span in spans]}, device)
        self._bounds = index["bounds"]
        self.states = index["states"]

    def run(self, mixer: Mixer, hidden: Tensor, before: State) -> tuple[Tensor, State]:
        """Take the hidden states at `places`, and return the mixer's outputs there and each sequence's last state."""
        if self._is_packed:
            cache: MixerCache = _PackedMixerCache(before, self._bounds)
            output = mixer(hidden[None], cache, self._bounds)
        else:
            cache = MixerCache(before)
            output = mixer(hidden.unflatten(0, (self._sequences, -1)), cache)
        return output.flatten(0, 1), cache.state


class MixerCalls:
    """These calls hold each token of a row once between them. This copies the tokens to the calls, and back."""

    def __init__(self, calls: Sequence[MixerCall], device: torch.device) -> None:
        self.calls = calls
        places = np.concatenate([call.places for call in calls])
        tokens = np.flatnonzero(np.concatenate([call.is_token for call in calls]))
        in_row_order = tokens[places[tokens].argsort()]
        self._index = indices_to_device({"to_calls": places, "to_row": in_row_order}, device)

    def inputs(self, hidden: Tensor) -> Sequence[Tensor]:
        """Return each call's part of the row's hidden states."""
        return hidden.index_select(0, self._index["to_calls"]).split([len(call.places) for call in self.calls])

    def joined(self, outputs: Sequence[Tensor]) -> Tensor:
        """Put the calls' outputs back in the row's order, without the gaps and the padding."""
        together = outputs[0] if len(outputs) == 1 else torch.cat(list(outputs))
        return together.index_select(0, self._index["to_row"])


def _of_like_length(spans: Sequence[Span]) -> list[list[Span]]:
    """Group the spans so that padding each group to its longest adds only a small part."""
    groups: list[list[Span]] = []
    for span in sorted(spans, key=lambda span: -span.length):
        if not groups or groups[-1][0].length - span.length > max(_CHUNK // 2, span.length // 4):
            groups.append([])
        groups[-1].append(span)
    return groups


def of_equal_length(spans: Sequence[Span]) -> list[list[Span]]:
    """Group the spans with no padding, which would spoil their last states."""
    ordered = sorted(spans, key=lambda span: span.length)
    return [list(group) for _, group in itertools.groupby(ordered, lambda span: span.length)]


def select_states(state: State, rows: Tensor) -> State:
    return {name: tensor.index_select(0, rows) for name, tensor in state.items()}


class Branches:
    """A micro-batch's calls of a mixer: first the sequences that start from zeros, then the prompts' continuations."""

    def __init__(self, examples: Sequence[Sequence[int]], gap: int | None, device: torch.device) -> None:
        """Each example is the length of its prompt, then those of its continuations."""
        prompts: list[Span] = []  # that several continuations share
        unshared: list[Span] = []  # a prompt with its only continuation
        continuations: dict[Span, list[int]] = {}
        start = 0
        for prompt_length, *lengths in examples:
            lengths = [length for length in lengths if length]
            if len(lengths) > 1:
                prompts.append(Span(start, prompt_length))
                continuations[prompts[-1]] = lengths
            else:
                unshared.append(Span(start, prompt_length + sum(lengths)))
            start += prompt_length + sum(lengths)

        if gap is None:
            prompt_groups = of_equal_length(prompts)
            first_groups = prompt_groups + _of_like_length(unshared)
        else:
            prompt_groups = first_groups = [prompts + unshared]
        branches: list[Span] = []
        for state, prompt in enumerate(itertools.chain(*prompt_groups)):
            start = prompt.start + prompt.length
            for length in continuations.get(prompt, ()):
                branches.append(Span(start, length, state))
                start += length
        branch_groups = [branches]
        if gap is None or not branches:
            branch_groups = _of_like_length(branches)

        first_calls = [MixerCall(group, gap, device) for group in first_groups]
        # The kernels for one token after a state have no backward pass, so a branch has at least two.
        branch_calls = [MixerCall(group, gap, device, min_width=2) for group in branch_groups]
        self._calls = MixerCalls(first_calls + branch_calls, device)
        self._prompt_calls = len(prompt_groups)
        self._first_calls = len(first_calls)

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        work = list(zip(self._calls.calls, self._calls.inputs(hidden)))
        outputs: list[Tensor] = []
        prompt_states: list[State] = []
        for number, (call, inputs) in enumerate(work[: self._first_calls]):
            output, after = call.run(mixer, inputs, {})
            outputs.append(output)
            if number < self._prompt_calls:
                prompt_states.append(after)
        if branch_work := work[self._first_calls :]:
            states = {name: torch.cat([state[name] for state in prompt_states]) for name in prompt_states[0]}
            for call, inputs in branch_work:
                output, _ = call.run(mixer, inputs, select_states(states, call.states))
                outputs.append(output)
        return self._calls.joined(outputs)
