"""Put a model on its device a block at a time, with the options that trade time for memory."""

import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import common
from fastpath import attention, products
from fastpath.paths import blocks
from plumbing import launch
from plumbing.flags import MayChange, Positive, require
from plumbing.models import probe, quantize


@dataclass(frozen=True)
class MemoryArgs:
    """Memory and speed. These never change the result beyond rounding, and may change when a run resumes."""

    micro_batch_tokens: MayChange[Positive[int]] = 4096 if torch.cuda.is_available() else 512
    """Tokens per forward pass on each rank: 4096 on CUDA, 512 on CPU. A longer example goes alone."""
    activation_checkpointing: MayChange[bool] = False
    """Keep only each block's input, and compute the rest again in the backward pass."""
    cpu_offload: MayChange[bool] = False
    """Keep weights, gradients and Adam's state on the host, and bring each block over when it runs."""
    shard_over: MayChange[Literal["all", "machine"]] = "all"
    """With machine, each machine has a whole sharded copy, and only a step's gradient goes between machines."""
    compile: MayChange[bool] = False
    """torch.compile the blocks, the LM head, and the sampler's decode step."""


def _machines(args: MemoryArgs) -> int:
    """That each have a copy of the model."""
    ranks = dist.get_world_size()
    sizes = (
        set(launch.gather(int(os.environ.get("LOCAL_WORLD_SIZE", ranks)))) if args.shard_over == "machine" else {ranks}
    )
    require(len(sizes) == 1, "--shard-over machine needs the same number of ranks on every machine")
    return ranks // sizes.pop()


def _mesh(args: MemoryArgs, device: torch.device) -> DeviceMesh:
    world: Any = dist.group.WORLD
    if (machines := _machines(args)) == 1:
        return DeviceMesh.from_group(world, device.type)
    return init_device_mesh(device.type, (machines, world.size() // machines), mesh_dim_names=("replicate", "shard"))


def fsdp_options(args: MemoryArgs, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """Arguments for `fully_shard`: compute in `dtype`, sum gradients in fp32, and free what was gathered."""
    return {
        "mesh": _mesh(args, device),
        "mp_policy": MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
        "offload_policy": CPUOffloadPolicy(pin_memory=device.type == "cuda") if args.cpu_offload else OffloadPolicy(),
        "reshard_after_forward": True,
    }


def _compile(model: nn.Module, args: MemoryArgs) -> None:
    """With --compile: each block, and a policy's LM head."""
    if not args.compile:
        return
    # Every model's blocks share one function, with a graph for each kind of layer, in training, scoring and sampling.
    torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, 64)
    torch._dynamo.config.specialize_float = True  # or a float is a host tensor, which a CUDA graph must not copy
    for block in blocks(model):
        block.forward = torch.compile(block.forward, dynamic=True)
    if isinstance(model, common.Policy):
        model.compile_head = True


def _checkpoint_activations(model: nn.Module, args: MemoryArgs) -> None:
    """With --activation-checkpointing. transformers' own switch works only in training mode, which has dropout."""
    if args.activation_checkpointing and any(parameter.requires_grad for parameter in model.parameters()):
        for block in blocks(model):
            again = functools.partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
            block.forward = functools.partial(again, block.forward, context_fn=attention.same_layout_again)


def _needs_fsdp(model: nn.Module, args: MemoryArgs, dtype: torch.dtype) -> bool:
    """Not where it would only copy the weights: on one rank, with nothing to cast or offload."""
    casts_itself = ("lora_", "token_rows", "value_head.", "lm.score.")
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    to_cast = [name for name in trained if not any(part in name for part in casts_itself)]
    return dist.get_world_size() > 1 or args.cpu_offload or (dtype != torch.float32 and bool(to_cast))


def _move(module: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Trained weights become fp32 and frozen ones `dtype`. Buffers, such as rotary frequencies, are not cast."""
    quantize.apply(module, dtype, device)
    for owner in module.modules():
        for parameter in owner.parameters(recurse=False):
            if not isinstance(parameter, DTensor):
                parameter.data = parameter.data.to(device, torch.float32 if parameter.requires_grad else dtype)
        for name, buffer in owner.named_buffers(recurse=False):
            setattr(owner, name, buffer.to(device))


def _reach_every_expert(model: nn.Module) -> None:
    """Where each expert is a module, one that gets no token gets a gradient of 0. FSDP needs the same on every rank."""

    def join(experts: list[Any], block: nn.Module, inputs: Any, outputs: Any) -> Any:
        weights = [weight for each in experts for weight in each.parameters() if weight.requires_grad]
        if not (weights and torch.is_grad_enabled()):
            return outputs
        nothing = torch.cat([weight.flatten()[:0] for weight in weights]).sum()
        return outputs + nothing if isinstance(outputs, torch.Tensor) else (outputs[0] + nothing, *outputs[1:])

    for block in blocks(model):
        lists = [
            (name, each) for name, each in block.named_modules() if isinstance(each, nn.ModuleList | nn.ModuleDict)
        ]
        if experts := [each for name, each in lists if "expert" in name and "lora_" not in name]:
            block.register_forward_hook(functools.partial(join, experts))


def units(model: nn.Module, args: MemoryArgs, dtype: torch.dtype, device: torch.device) -> Iterator[nn.Module]:
    """Yield each block for `fully_shard` as it reaches the device, then the root, which keeps tied weights together.

    If FSDP has nothing to do, the model is moved and nothing is yielded. Every rank must call this.
    """
    _compile(model, args)
    _checkpoint_activations(model, args)
    _reach_every_expert(model)
    if _needs_fsdp(model, args, dtype):
        for module in (*blocks(model), model):  # frozen blocks too: the root would gather them all at once
            _move(module, dtype, device)
            yield module
    else:
        _move(model, dtype, device)
        if device.type == "cpu":
            _add_embedding_rows_in_place(model.get_submodule("lm"))
    _settle(model, args, dtype, device)


def _settle(model: Any, args: MemoryArgs, dtype: torch.dtype, device: torch.device) -> None:
    model.device, model.micro_batch_tokens = device, args.micro_batch_tokens
    model.is_replicated = isinstance(model, FSDPModule) and _machines(args) > 1
    if not args.compile:
        products.use_in(model)
    probe.check(model, dtype, args.compile)


def place_whole(model: nn.Module, args: MemoryArgs, dtype: torch.dtype, device: torch.device) -> None:
    """For a model that only samples or scores: a copy on each device. Every rank must call this."""
    _compile(model, args)
    _move(model, dtype, device)
    _settle(model, args, dtype, device)


def _add_embedding_rows_in_place(lm: Any) -> None:
    """Spare each micro-batch a vocabulary-sized gradient of mostly zeros. `.grad` itself stays dense."""
    embedding = lm.get_input_embeddings()
    # With a padding row, the sparse backward pass would read a mask on the host.
    if isinstance(embedding, nn.Embedding) and embedding.weight.requires_grad and embedding.padding_idx is None:
        embedding.sparse = True
        embedding.weight.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", p.grad.to_dense()))


def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor, where FSDP may have given a distributed one."""
    if not isinstance(tensor, DTensor):
        return tensor
    on_device: Any = tensor.to(tensor.device_mesh.device_type)  # --cpu-offload keeps shards on the host
    return on_device.full_tensor()


def skip_unless_finite(optimizer: torch.optim.Optimizer, *scalars: torch.Tensor) -> None:
    """Make the optimizer's next step do nothing if a scalar is NaN or infinite."""
    found, device = ~torch.stack(scalars).isfinite().all(), optimizer.param_groups[0]["params"][0].device
    if optimizer.defaults.get("fused"):
        vars(optimizer)["found_inf"] = found.to(device, torch.float32)  # the switch that torch.amp.GradScaler uses
    elif found:  # a host read
        optimizer.zero_grad()
