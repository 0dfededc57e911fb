"""Run under torchrun: load a DCP sharded, take one training step, and save."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh

import isologit
from isologit.models.parallel import shard_data_parallel, shard_tensor_parallel


def step(model, tokens):
    logits = model(tokens)
    torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()).backward()
    torch.optim.SGD(model.parameters(), 0.1, foreach=False).step()
    return logits.detach()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    mesh, tokens = init_device_mesh("cpu", (dist.get_world_size(),)), torch.load("tokens.pt")
    for name, shard in (("fsdp", shard_data_parallel), ("tp", shard_tensor_parallel)):
        model = isologit.load(sys.argv[1], device="meta")
        shard(model, mesh)
        state = model.to_empty(device="cpu").state_dict()
        dcp.load(state, checkpoint_id=sys.argv[1])
        assert model.layers[0].attention.wq.weight.to_local().shape[0] == 48
        torch.save(step(model.train(), tokens), f"{name}-{dist.get_rank()}.pt")
        dcp.save(model.state_dict(), checkpoint_id=f"{name}-trained")
    dist.barrier()
    dist.destroy_process_group()
