"""Joining the other ranks, and work whose failure on one of them is a failure on all."""

import atexit
import contextlib
import datetime
import fcntl
import functools
import glob
import os
import socket
import struct
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import transformers

from plumbing import console
from plumbing.console import UserError
from plumbing.launch import ending, user_code

_Result = TypeVar("_Result")
_GET_ADDRESS = 0x8915  # Linux's SIOCGIFADDR


def device() -> torch.device:
    """This rank's, once it has started."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def _name_of_attempt(store: Any, rank: int, ranks: int) -> str:
    """torchrun's store outlives a restart, and ranks must not find the addresses of the attempt before.

    Each machine counts its own restarts. So rank 0 picks a new name, and gives it to whoever asks with a new word.
    """
    word, deadline = uuid.uuid4().hex, time.monotonic() + store.timeout.total_seconds()
    if rank:
        store.set(f"plain-rlhf/asks/{rank}", word)
        name = store.get(f"plain-rlhf/answer/{word}").decode()
        store.set(f"plain-rlhf/heard/{name}/{rank}", "")
        return name
    waiting = list(range(1, ranks))
    while waiting := [other for other in waiting if not store.check([f"plain-rlhf/heard/{word}/{other}"])]:
        if time.monotonic() > deadline:
            raise UserError(f"ranks {waiting} never joined: see that every machine has started")
        for other in waiting:
            store.set(f"plain-rlhf/answer/{store.get(f'plain-rlhf/asks/{other}').decode()}", word)
        time.sleep(0.01)
    return word


def _refuse_an_idle_gpu() -> None:
    """With too old a driver, or a build for CPUs, torch would quietly train on the CPU."""
    if glob.glob("/dev/nvidia[0-9]*") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        raise UserError(
            f"this machine has a GPU, and torch {torch.__version__} cannot use it. Install a build of torch for your "
            "driver, whose CUDA version `nvidia-smi` shows. To train on the CPU all the same, set CUDA_VISIBLE_DEVICES="
        )


def _interface_towards(address: str) -> str | None:
    """The one that would carry a packet there. None is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as own:
        own.connect((address, 9))
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no address
                answer = fcntl.ioctl(own, _GET_ADDRESS, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == own.getsockname()[0]:
                    return name
    return None


def _choose_interface(store: Any, rank: int, ranks: int) -> None:
    """gloo binds to where the host's name resolves, which is often loopback. So may the first machine's own name.

    Each takes the interface that leads to the first machine, as the last one knows it.
    """
    if rank == ranks - 1:
        found = "nowhere"
        with contextlib.suppress(OSError):
            found = socket.gethostbyname(os.environ["MASTER_ADDR"])
        store.set("master's address", found)
    if (address := store.get("master's address").decode()) != "nowhere" and (name := _interface_towards(address)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def start(seed: int) -> torch.device:
    """Join torchrun's ranks, or form a group of one. Returns this rank's device."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages: on a CPU, large new tensors cost far fewer faults
    if not any(name.startswith("PYTORCH_") and name.endswith("ALLOC_CONF") for name in os.environ):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"  # our shapes change at every step
    transformers.logging.set_verbosity_error()  # what its load reports say is checked, and refused, by our loaders
    transformers.logging.disable_progress_bar()
    torch.manual_seed(seed)
    user_code.forget()
    console.forget()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it makes a plan for each new shape, and ours change at every step
    backend = "gloo"
    if torch.cuda.is_available():
        index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if index >= count:
            raise UserError(f"this machine shows {count} GPUs: set --nproc-per-node to at most that")
        backend = "cuda:nccl,cpu:gloo"  # gloo serves --cpu-offload
        torch.cuda.set_device(index)
    else:
        _refuse_an_idle_gpu()
    if dist.is_initialized():
        return device()
    if "RANK" in os.environ and "MASTER_ADDR" in os.environ:
        store, rank, ranks = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(_name_of_attempt(store, rank, ranks), store)
        if int(os.environ.get("LOCAL_WORLD_SIZE", ranks)) < ranks:
            _choose_interface(store, rank, ranks)
    else:
        store, rank, ranks = dist.HashStore(), 0, 1
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    dist.all_reduce(
        torch.zeros((), device=device())
    )  # NCCL takes its memory at the first call, so before the models do
    # After FSDP, gloo's threads outlive destroy_process_group. They need the GIL to free the last collective's tensors,
    # and asking for it while Python shuts down aborts a finished run. They cannot be joined, and a barrier is no cure.
    atexit.register(time.sleep, 0.25)
    return device()


@functools.cache
def _patient_group(world: Any) -> Any:
    """Ranks wait here while one runs the user's code, however long that takes. A rank that dies still ends the wait."""
    return dist.new_group(backend="gloo", timeout=datetime.timedelta(days=20))


def gather(value: Any) -> list[Any]:
    """Every rank's Python value, on every rank."""
    values = [value] * dist.get_world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value, _patient_group(dist.group.WORLD))
    return values


@contextlib.contextmanager
def together(kind: type[UserError] = UserError) -> Iterator[list[Any]]:
    """For work that can fail on one rank alone: all ranks raise the first error, so none is left waiting.

    What the block adds to the list goes in the same gather, and then the list has every rank's.
    """
    results, message = list[Any](), None
    try:
        yield results
    except Exception as error:
        message = ending.describe(error)
    by_rank, messages = zip(*gather((results, message)))
    for first in filter(None, messages):
        raise kind(first)
    results[:] = [each for own in by_rank for each in own]


def on_every_rank(work: Callable[[], _Result], kind: type[UserError] = UserError) -> list[_Result]:
    """Each rank's result, on every rank."""
    with together(kind) as results:
        results.append(work())
    return results


def on_rank_zero(work: Callable[..., _Result], *args: Any, **kwargs: Any) -> _Result:
    """Rank 0 does the work, and every rank gets its result or its error. Every rank must call this."""
    results: list[Any] = on_every_rank(lambda: None if dist.get_rank() else work(*args, **kwargs))
    return results[0]
