"""Recurrent layers in a packed row. A block's mixer runs each sequence by itself, and all else sees the whole row.

A mixer is the module that holds a block's convolution, and perhaps a recurrent state. transformers gives them all one
interface to a cache, which `State` stands in for. So a prompt runs once, and its continuations start from its state.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastpath import attention
from fastpath.transfer import indices_to_device

Tensors = dict[str, Tensor]  # a state's, each [sequences, ...]. None of them is a state of zeros.
Mixer = Callable[[Tensor, Tensors], tuple[Tensor, Tensors]]  # [sequences, length, hidden], and the state: before, after
_CHUNK = 64  # tokens. Kernels pad a sequence to about this anyway.


class State:
    """For one call of a mixer. It never writes in place, so gradients pass through it."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = dict(tensors)

    def get_conv_state(self, _: int, state_idx: int = 0) -> Tensor | None:
        return self.tensors.get(f"conv {state_idx}")

    def update_conv_state(self, new: Tensor, _: int, conv_kernel_size: int, state_idx: int = 0) -> Tensor:
        before = self.get_conv_state(_, state_idx)
        whole = F.pad(new, (conv_kernel_size, 0)) if before is None else torch.cat([before, new], -1)
        self.tensors[f"conv {state_idx}"] = whole[..., -conv_kernel_size:]
        return whole

    def get_recurrent_state(self, _: int, state_idx: int = 0) -> Tensor | None:
        return self.tensors.get(f"recurrent {state_idx}")

    def update_recurrent_state(self, new: Tensor, _: int, state_idx: int = 0) -> Tensor:
        self.tensors[f"recurrent {state_idx}"] = new
        return new

    def is_recording_past(self, _: int) -> bool:
        return True  # or else a mixer would update its convolution's state in place

    def get_recurrent_states_to_keep(self, _: int) -> int:
        return 0


def mixers(lm: nn.Module) -> list[nn.Module]:
    holders = [each for each in lm.modules() if any(isinstance(part, nn.Conv1d) for part in each.children())]
    return [each for each in holders if "cache" in inspect.signature(type(each).forward).parameters]


@torch.compiler.disable  # the number of calls changes with every batch
def _forward(module: Any, hidden_states: Tensor, *args: Any, **options: Any) -> Any:
    if (layout := attention.current_layout.get()) is None:
        return type(module).forward(module, hidden_states, *args, **options)

    def mixer(hidden: Tensor, before: Tensors) -> tuple[Tensor, Tensors]:
        return type(module).forward(module, hidden, cache=(state := State(before))), state.tensors

    return layout.mix(mixer, hidden_states[0])[None]


def use_layouts(lm: nn.Module) -> None:
    """A call with no layout runs as before."""
    for module in mixers(lm):
        module.forward = functools.partial(_forward, module)


def _of_like_length(lengths: Sequence[int]) -> list[list[int]]:
    """Groups, each with its longest first, of which padding takes a small part."""
    groups: list[list[int]] = []
    for i in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        if not groups or lengths[groups[-1][0]] - lengths[i] > max(_CHUNK // 2, lengths[i] // 4):
            groups.append([])
        groups[-1].append(i)
    return groups


def of_equal_length(lengths: Sequence[int]) -> list[list[int]]:
    """Where the last state is wanted, there can be no padding."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    return [list(group) for _, group in itertools.groupby(order, lengths.__getitem__)]


class Branches:
    """A micro-batch's calls of a mixer. First come the prompts that several continuations share, and then the rest."""

    def __init__(self, examples: Sequence[Sequence[int]], device: torch.device) -> None:
        """Each example is the length of its prompt, then those of its continuations."""
        # Each has a start and a length, and a branch has its prompt's number.
        prompts, alone, branches = (list[tuple[int, int, int]]() for _ in range(3))
        at = 0
        for prompt, *continuations in examples:
            if len(sizes := [size for size in continuations if size]) < 2:
                alone.append((at, prompt + sum(sizes), 0))
            else:
                starts = at + prompt + np.cumsum([0, *sizes])
                branches += [(start, size, len(prompts)) for start, size in zip(starts.tolist(), sizes)]
                prompts.append((at, prompt, 0))
            at += prompt + sum(sizes)
        first = of_equal_length([size for _, size, _ in prompts])
        place_of = np.argsort([i for group in first for i in group])  # a prompt's, among the states
        calls = [[prompts[i] for i in group] for group in first]
        self._prompts = len(calls)
        calls += [[alone[i] for i in group] for group in _of_like_length([size for _, size, _ in alone])]
        self._stateless = len(calls)
        calls += [[branches[i] for i in group] for group in _of_like_length([size for _, size, _ in branches])]

        # The kernels for one token after a state have no backward pass, so a branch has at least two.
        self._shapes = [(len(call), max(call[0][1], 1 + (n >= self._stateless))) for n, call in enumerate(calls)]
        sequences = [(*each[:2], width) for call, (_, width) in zip(calls, self._shapes) for each in call]
        forth = np.concatenate([start + np.arange(width).clip(max=size - 1) for start, size, width in sequences])
        arrays = {"forth": forth, "back": np.unique(forth, return_index=True)[1]}
        arrays |= {str(n): place_of[[each[2] for each in calls[n]]] for n in range(self._stateless, len(calls))}
        self._index = indices_to_device(arrays, device)

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        inputs = hidden.index_select(0, self._index["forth"]).split([rows * width for rows, width in self._shapes])
        outputs, states, joined = [], list[Tensors](), Tensors()
        for number, (each, shape) in enumerate(zip(inputs, self._shapes)):
            if number == self._stateless:
                joined = {name: torch.cat([state[name] for state in states[: self._prompts]]) for name in states[0]}
            before = {name: x.index_select(0, self._index[str(number)]) for name, x in joined.items()}
            output, after = mixer(each.unflatten(0, shape), before)
            outputs.append(output.flatten(0, 1))
            states += [after] * (number < self._prompts)
        return torch.cat(outputs).index_select(0, self._index["back"])


class States:
    """The engine's: for each call of a mixer, a state for each row that the cache holds, and a last that is junk."""

    def __init__(self, count: int, device: torch.device) -> None:
        self._count, self._device = count, device
        self.buffers: list[Tensors] = []

    def copy(self, sources: Sequence[int | None], targets: Sequence[int]) -> None:
        """From None, zeros."""
        for buffer in (buffer for each in self.buffers for buffer in each.values()):
            for source, target in zip(sources, targets):
                buffer[target].zero_() if source is None else buffer[target].copy_(buffer[source])

    def prepare(self, step: Any, pieces: Sequence[Any]) -> None:
        """For a pass over a `cache.Step`'s tokens, and then the pieces'. A row that has finished stands still."""
        lengths, self._calls = [len(piece.ids) for piece in pieces], 0
        self._groups = of_equal_length(lengths)
        self._sizes = [0 if step is None else len(step.tokens), *lengths]
        rows = {str(group[0]): np.array([pieces[i].state for i in group]) for group in self._groups}
        self._rows = indices_to_device(rows, self._device) if rows else {}
        self._step = step and (step.states, step.states.where(step.running.bool(), self._count))

    def _run(self, mixer: Mixer, hidden: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        buffers = self.buffers[self._calls]
        output, after = mixer(hidden, {name: x.index_select(0, sources) for name, x in buffers.items()})
        for name, new in after.items():
            if name not in buffers:
                buffers[name] = new.new_zeros(self._count + 1, *new.shape[1:])
            buffers[name].index_copy_(0, targets, new.to(buffers[name].dtype))
        return output

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        """The pieces go first, since a row's step follows its piece."""
        self.buffers += [{}] * (self._calls == len(self.buffers))
        stepped, *parts = hidden.split(self._sizes)
        for group in self._groups:
            rows = self._rows[str(group[0])]
            for i, output in zip(group, self._run(mixer, torch.stack([parts[i] for i in group]), rows, rows)):
                parts[i] = output
        parts[:0] = [self._run(mixer, stepped[:, None], *self._step)[:, 0]] if self._step else []
        self._calls += 1
        return parts[0] if len(parts) == 1 else torch.cat(parts)
