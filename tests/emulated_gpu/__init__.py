"""Make a CPU pretend to be a CUDA device, so that the lines which only a GPU reaches compute real numbers.

Whether torch's CUDA build accepts those lines is for tests/cuda_build to show.

    python tests/emulated_gpu sft.py ARGS...
    torchrun --standalone --nproc-per-node 2 tests/emulated_gpu sft.py ARGS...
    with emulated_gpu.emulated(capability=(8, 0)) as gpu: ...

    EMULATED_CAPABILITY=8.0   the card: 9.0 by default, and 7.5 is a T4, with no native bf16 and no flash kernel
    EMULATED_GIB=0.5          its memory, 80 by default. Past that, an allocation raises torch.OutOfMemoryError.
    EMULATED_GPUS=4           how many there are, 2 by default. CUDA_VISIBLE_DEVICES can hide them from the command.
    EMULATED_SYNCS=1          at exit, print the lines at which the host waited for the device, and how often

How it works. Every tensor stays on the CPU, and a tag on its storage says that it is on a device. A function mode
answers `.device` from the tag, and turns `device="cuda"` and `.to` into tagged copies. Below autograd, a dispatch mode
checks each operator's inputs, passes the tag to its outputs, and counts syncs and bytes. While a graph is captured it
works out shapes alone, and notes each operator with the addresses of its tensors. `torch.cuda` is a set of stand-ins,
NCCL is gloo, and under the command, a Python process that `subprocess` starts is emulated too.

What it catches:
- An operator on both host and device tensors, and `.numpy()` of a device tensor.
- In a capture: a host read, and a shape that depends on data.
- In a replay: numbers, shapes and branches are frozen, and a rebound tensor keeps its old values, as on a GPU. If the
  old memory is gone, as after FSDP reshards, the replay raises where a GPU would read whatever is there now.
- Offsets and lengths that do not fit the flash kernel's inputs. The real kernel would be wrong in silence.

The start-up check turns an error in a fast path into a warning, and exits with 0. So look for "takes a slower path".

What it cannot show: speed; CUDA's rounding, or which SDPA kernel it picks; races between streams, or a read before a
non-blocking copy has ended, since all work is done at once; NCCL's own hangs; torch.compile, which runs eagerly; CUDA
autocast and generators; other libraries' CUDA kernels. Memory is that of live tensors, with no workspaces or
fragmentation, and a graph keeps all its temporaries. In any thread but the main one, all tensors look like the host's.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from . import stand_ins
from .device import Card, State, state
from .functions import Functions
from .operators import Operators


def install(undo: contextlib.ExitStack, card: Card) -> State:
    """Until `undo` is closed. Returns the counters, which start from 0."""
    vars(state).update(vars(State(card)))
    stand_ins.put_in_place(undo)
    undo.enter_context(Functions())
    undo.enter_context(Operators())
    return state


@contextlib.contextmanager
def emulated(**card: Any) -> Iterator[State]:
    """The arguments are `Card`'s fields, and override the environment's.

    A default that was chosen at import, such as that of --micro-batch-tokens, stays the CPU's.
    """
    with contextlib.ExitStack() as undo:
        yield install(undo, dataclasses.replace(Card.from_environment(), can_be_hidden=False, **card))
