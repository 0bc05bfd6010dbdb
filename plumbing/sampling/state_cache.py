"""Our engine's states for recurrent layers, which stand in the place of a KV cache there."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastpath.recurrent import Mixer, MixerCache, MixerCall, MixerCalls, Span, State, of_equal_length, select_states
from fastpath.transfer import indices_to_device


class StateCache:
    """For each call of a mixer, it has a state for each request that the engine holds, and one spare."""

    def __init__(self, count: int, device: torch.device) -> None:
        self._count = count
        self._device = device
        self.buffers: list[State] = []

    def _tensors(self) -> list[Tensor]:
        return [tensor for state in self.buffers for tensor in state.values()]

    def clear(self, rows: Sequence[int]) -> None:
        if rows:
            index = indices_to_device({"rows": rows}, self._device)
            for tensor in self._tensors():
                tensor.index_fill_(0, index["rows"], 0)

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        if sources:
            index = indices_to_device({"sources": sources, "targets": targets}, self._device)
            for tensor in self._tensors():
                tensor.index_copy_(0, index["targets"], tensor.index_select(0, index["sources"]))

    def prepare(self, states: Tensor | None, running: Tensor | None, prefills: Sequence[Span]) -> None:
        """Get ready for a pass over a token for each of `states`, and then the `prefills`, whose places start at 0."""
        self._layer = 0
        self._prefills = prefills
        self._prefill_calls: MixerCalls | None = None
        self._sources = states
        if states is not None and running is not None:
            self._targets = states.where(running.bool(), self._count)  # a row that has finished writes to the spare

    def _store(self, state: State, rows: Tensor) -> None:
        buffers = self.buffers[self._layer]
        for name, new in state.items():
            if name not in buffers:
                buffers[name] = new.new_zeros(self._count + 1, *new.shape[1:])
            buffers[name].index_copy_(0, rows, new.to(buffers[name].dtype))

    def _prefill(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        if self._prefill_calls is None:
            groups = of_equal_length(self._prefills) if mixer.gap is None else [list(self._prefills)]
            self._prefill_calls = MixerCalls(
                [MixerCall(group, mixer.gap, self._device) for group in groups], self._device
            )
        outputs = []
        for call, inputs in zip(self._prefill_calls.calls, self._prefill_calls.inputs(hidden)):
            output, after = call.run(mixer, inputs, select_states(self.buffers[self._layer], call.states))
            self._store(after, call.states)
            outputs.append(output)
        return self._prefill_calls.joined(outputs)

    def _decode(self, mixer: Mixer, hidden: Tensor, sources: Tensor) -> Tensor:
        cache = MixerCache(select_states(self.buffers[self._layer], sources), may_write_in_place=True)  # on a copy
        output = mixer(hidden[:, None], cache)
        self._store(cache.state, self._targets)
        return output[:, 0]

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        """The prefills go first, since a row's decode step follows its prefill."""
        if self._layer == len(self.buffers):
            self.buffers.append({})
        decoded = 0 if self._sources is None else len(self._sources)
        outputs = []
        if self._prefills:
            outputs.append(self._prefill(mixer, hidden[decoded:]))
        if self._sources is not None:
            outputs.insert(0, self._decode(mixer, hidden[:decoded], self._sources))
        self._layer += 1
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
