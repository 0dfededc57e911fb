"""Save torchtitan's own debug model through its own checkpoint manager, with logits from its forward pass."""

import importlib
import os
import sys

os.environ["TORCHDYNAMO_DISABLE"] = "1"  # its attention then runs without a compiler

import torch
import torch.distributed.pipelining as pipelining
from safetensors.torch import save_file

# Its pipeline runtime, which is not used here, imports two names from a later torch.
for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    vars(pipelining).setdefault(name, object)

from torchtitan.components.checkpointer import CheckpointManager  # noqa: E402
from torchtitan.components.optim import EMA, AdamW, LRSchedulersContainer, OptimizersContainer  # noqa: E402
from torchtitan.config.parallelism import ParallelismConfig  # noqa: E402

torch.manual_seed(0)
family = importlib.import_module(f"torchtitan.models.{sys.argv[1]}")
config = family.build_model_config("debugmodel", parallelism=ParallelismConfig(), seq_len=128, attn_backend="flex")
config.layers = config.layers[:2]
model = config.build()
model.init_states()
with torch.no_grad():
    for parameter in model.parameters():
        noise = torch.randn_like(parameter)
        parameter.copy_(1 + 0.3 * noise if parameter.ndim == 1 else noise / parameter.shape[-1] ** 0.5)
    tokens, positions = torch.randint(2048, (128,)), torch.arange(128)
    logits = model.eval()(tokens, positions, model._get_attention_metadata(positions))
save_file({"input_ids": tokens, "logits": logits}, "saved.safetensors")

optimisers = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", fused=False)]).build(model_parts=[model])
manager = CheckpointManager(
    CheckpointManager.Config(interval=1, keep_latest_k=0),
    model_parts=[model],
    optimizers=optimisers,
    lr_schedulers=LRSchedulersContainer(optimisers, lambda step: 1.0),
    ema=EMA.Config(decays=[0.99]).build(model_parts=[model]),
    extra_states={"train_state": {"step": 1}},
    sd_adapter=None,
)
manager.save(1)
