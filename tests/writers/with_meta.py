"""Under torchrun: save Meta's own Llama 3 class, one file for each model-parallel rank, with its logits."""

import json
from pathlib import Path

import torch
import torch.distributed as dist
from fairscale.nn.model_parallel.initialize import initialize_model_parallel
from llama_models.llama3.args import ModelArgs
from llama_models.llama3.model import Transformer
from safetensors.torch import save_file

dist.init_process_group("gloo")
initialize_model_parallel(dist.get_world_size())
params = {"dim": 96, "n_layers": 2, "n_heads": 6, "n_kv_heads": 2, "vocab_size": 264, "multiple_of": 32}
params |= {"ffn_dim_multiplier": 1.3, "norm_eps": 1e-5, "rope_theta": 5e5, "use_scaled_rope": True}
model = Transformer(ModelArgs(**params, max_seq_len=256, max_batch_size=1))

shared, own = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1 + dist.get_rank())
with torch.no_grad():
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=shared if parameter.ndim == 1 else own)
        parameter.copy_(1 + 0.3 * noise if parameter.ndim == 1 else noise / 8)
tokens = torch.randint(264, (1, 256), generator=shared)
logits = model(tokens, 0)

Path("meta").mkdir(exist_ok=True)
torch.save(model.state_dict(), f"meta/consolidated.{dist.get_rank():02}.pth")
if dist.get_rank() == 0:
    Path("meta/params.json").write_text(json.dumps(params))
    save_file({"input_ids": tokens, "logits": logits}, "saved.safetensors")
dist.destroy_process_group()
