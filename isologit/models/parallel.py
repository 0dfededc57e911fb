"""Shard the reference Llama across the processes of a training job."""

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

from isologit.errors import InputError
from isologit.models.decoder import Decoder
from isologit.models.llama import RMSNorm, Transformer


def shard_data_parallel(model: Decoder, mesh: DeviceMesh) -> None:
    """FSDP2, with each block as one unit."""
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)


def shard_tensor_parallel(model: Transformer, mesh: DeviceMesh) -> None:
    """Split attention by head, the feed-forward by channel, and the embedding and head by token."""
    for count, what in ((model.config.kv_heads, "key heads"), (model.config.ffn_width, "feed-forward channels")):
        if count % mesh.size():
            raise InputError(f"{mesh.size()} ranks do not divide {count} {what}. Use a number that does.")
    plan: dict[str, ParallelStyle] = {
        "tok_embeddings": RowwiseParallel(input_layouts=Replicate()),
        "layers.*.attention.w[qkv]": ColwiseParallel(),
        "layers.*.attention.wo": RowwiseParallel(),
        "layers.*.feed_forward.w[13]": ColwiseParallel(),
        "layers.*.feed_forward.w2": RowwiseParallel(),
        "output": ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model, mesh, plan)
    model.tie()
    for name, module in model.named_modules():
        if isinstance(module, RMSNorm) and name.endswith(("q_norm", "k_norm")):
            _sum_gradient(module, mesh)


def _sum_gradient(norm: RMSNorm, mesh: DeviceMesh) -> None:
    """Each rank applies a per-head norm to its own heads only, so it sees only part of the gradient."""

    def reduce(gradient: Tensor) -> Tensor:
        total = gradient.clone()
        dist.all_reduce(total, group=mesh.get_group())
        return total

    def before(module: RMSNorm, _: object) -> None:
        # Hooked at each call, since `to_empty` and FSDP2 replace the parameter.
        if module.weight.requires_grad and not module.weight._backward_hooks:
            module.weight.register_hook(reduce)

    norm.register_forward_pre_hook(before)
