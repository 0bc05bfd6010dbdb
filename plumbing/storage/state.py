"""All that training changes, and how it divides into a checkpoint's tensors and its other values."""

import copy
import io
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from plumbing import launch
from plumbing.console import UserError

_CHUNK = 2**22
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _digest(tensor: Tensor) -> Tensor:
    """Of this rank's shard, made on its device: each element's bits count by its place."""
    bits = local(tensor.detach()).flatten().view(_INTEGERS[tensor.element_size()])
    places = torch.arange(1, min(len(bits), _CHUNK) + 1, device=bits.device).square()
    return torch.stack([(chunk * places[: len(chunk)]).sum() for chunk in bits.split(_CHUNK)]).sum()


@dataclass(frozen=True)
class State:
    """Loading writes into these objects. Make it while the models are still as they were loaded."""

    models: Mapping[str, nn.Module]
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer]
    extra: Mapping[str, Any] = field(default_factory=dict)  # the same on every rank, as are the next
    constants: Mapping[str, Tensor] = field(default_factory=dict)  # computed once by each new run, a branch too
    _as_loaded: dict[str, Tensor] = field(default_factory=dict, repr=False)  # a digest of each frozen tensor

    def __post_init__(self) -> None:
        if not self._as_loaded:
            self._as_loaded.update({name: _digest(tensor) for name, tensor in self.frozen().items()})

    @property
    def optimizers(self) -> Sequence[torch.optim.Optimizer]:
        return self.optimizer if isinstance(self.optimizer, Sequence) else [self.optimizer]

    def trained(self) -> dict[str, nn.Parameter]:
        named = nn.ModuleDict(self.models).named_parameters()
        return {name: parameter for name, parameter in named if parameter.requires_grad}

    def frozen(self) -> dict[str, Tensor]:
        """The other weights, and the buffers that a model stores."""
        models = nn.ModuleDict(self.models)
        stored = models.state_dict().keys()
        named = [*models.named_parameters(), *((name, x) for name, x in models.named_buffers() if name in stored)]
        return {name: tensor.detach() for name, tensor in named if not tensor.requires_grad}

    def changed(self) -> dict[str, Tensor]:
        """The frozen tensors that are no longer as they were loaded. Every rank must call this."""
        frozen, device = self.frozen(), launch.device()
        same = [(_digest(x) == self._as_loaded.get(name, 0)).to(device) for name, x in frozen.items()]
        by_rank = launch.gather(torch.stack(same).tolist()) if same else []
        return {name: frozen[name] for name, *are_same in zip(frozen, *by_rank) if not all(are_same)}

    def optimised(self) -> Iterator[tuple[str, torch.optim.Optimizer, Tensor]]:
        """Each weight of each optimizer, after the start of its state's keys."""
        names = {tensor: f"extra.{name}" for name, tensor in self.extra.items() if isinstance(tensor, Tensor)}
        names |= {parameter: name for name, parameter in nn.ModuleDict(self.models).named_parameters()}
        for number, optimizer in enumerate(self.optimizers, 1):
            for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
                if weight not in names:
                    raise UserError("an optimizer has a weight that no checkpoint would: add it to the script's State")
                yield f"{'adam' if number == 1 else f'optimizer-{number}'}/{names[weight]}/", optimizer, weight

    def entries(self) -> dict[str, Any]:
        """By their keys in a checkpoint: all but frozen tensors."""
        entries = {f"extra/{name}": value for name, value in {**self.extra, **self.constants}.items()}
        entries |= {f"weights/{name}": parameter for name, parameter in self.trained().items()}
        for start, optimizer, weight in self.optimised():
            entries |= {f"{start}{key}": value for key, value in optimizer.state.get(weight, {}).items()}
        return {key: value.detach() if isinstance(value, Tensor) else value for key, value in entries.items()}

    def settings(self) -> list[dict[str, Any]]:
        """For each optimizer: its kind, its groups without their weights, and any state that belongs to no weight."""
        return [
            {
                "kind": type(optimizer).__name__,
                "groups": [{name: x for name, x in own.items() if name != "params"} for own in optimizer.param_groups],
                "state": {name: x for name, x in optimizer.state.items() if not isinstance(name, Tensor)},
            }
            for optimizer in self.optimizers
        ]

    def take_settings(self, settings: Sequence[Mapping[str, Any]], with_groups: bool = True) -> None:
        for optimizer, stored in zip(self.optimizers, settings):
            optimizer.state.update(stored["state"])
            for group, own in zip(optimizer.param_groups, stored["groups"] if with_groups else ()):
                group.update(own)

    def make_optimizer_state(self, starts: Collection[str]) -> None:
        """An optimizer makes its state at a weight's first gradient. So take a step, whose work loading overwrites."""
        settings = copy.deepcopy(self.settings())
        for optimizer in self.optimizers:
            for start, owner, weight in self.optimised():
                weight.grad = torch.zeros_like(weight) if owner is optimizer and start in starts else None
            optimizer.step()
            optimizer.zero_grad()
        self.take_settings([each | {"state": {}} for each in settings])

    def put(self, key: str, value: Any) -> None:
        """A stored value that was not loaded in place. A list, a dictionary or a set stays the same object."""
        if (name := key.removeprefix("extra/")) == key:
            start, _, name = key.rpartition("/")
            (holder,) = (each.state[weight] for own, each, weight in self.optimised() if own == f"{start}/")
        else:
            holder = self.extra
        if isinstance(ours := holder.get(name), list | dict | set) and type(ours) is type(value):
            ours.clear()
            ours.extend(value) if isinstance(ours, list) else ours.update(value)
        else:
            holder[name] = value


def as_bytes(values: Mapping[str, Any]) -> bytes:
    """Refuses any that `torch.load(weights_only=True)` would not read back, or that holds only one rank's shard."""

    def refuse_shards(value: Any) -> None:
        if isinstance(value, DTensor):
            raise ValueError("a sharded tensor must be an entry of its own")
        for part in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
            refuse_shards(part)

    try:
        refuse_shards(dict(values))
        torch.save(dict(values), file := io.BytesIO())
        torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)
    except OSError:
        raise
    except Exception as error:  # pickling runs the value's own code
        if len(values) > 1:  # find which
            for key, value in values.items():
                as_bytes({key: value})
        reason = re.search(r"Unsupported \w+: \w+ \S+|$", str(error))[0] or error  # type: ignore[index]
        raise UserError(
            f"a checkpoint cannot hold State's {next(iter(values))} ({reason}): "
            "use tensors, numbers and text, in any lists, tuples and dictionaries"
        ) from None
    return file.getvalue()
