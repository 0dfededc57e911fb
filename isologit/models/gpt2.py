"""GPT-2, under the names of `GPTModel` in *Build a Large Language Model From Scratch*."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isologit.models.attention import AttentionSpec, Step
from isologit.models.config import GPT2Config
from isologit.models.decoder import Decoder
from isologit.models.layers import ACTIVATIONS, Embedding, Linear
from isologit.models.settings import build


class LayerNorm(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.scale = nn.Parameter(torch.ones(config.emb_dim))
        self.shift = nn.Parameter(torch.zeros(config.emb_dim))

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.scale.shape, self.scale, self.shift, self.eps)


class MultiHeadAttention(nn.Module):
    def __init__(self, config: GPT2Config, layer: int) -> None:
        super().__init__()
        scale = config.head_size**-0.5 if config.scale_attention else 1.0
        self.spec = AttentionSpec(config.head_size, scale / (layer + 1) if config.scale_by_inverse_layer else scale)
        self.drop_rate = config.drop_rate if config.attn_drop_rate is None else config.attn_drop_rate
        self.W_query = Linear(config.emb_dim, config.emb_dim, config.qkv_bias)
        self.W_key = Linear(config.emb_dim, config.emb_dim, config.qkv_bias)
        self.W_value = Linear(config.emb_dim, config.emb_dim, config.qkv_bias)
        self.out_proj = Linear(config.emb_dim, config.emb_dim)

    def forward(self, x: Tensor, step: Step, layer: int) -> Tensor:
        q, k, v = self.W_query(x), self.W_key(x), self.W_value(x)
        out: Tensor = self.out_proj(step.attend(q, k, v, self.spec, layer, self.drop_rate if self.training else 0.0))
        return out


class FeedForward(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            Linear(config.emb_dim, config.ffn_width),
            ACTIVATIONS[config.activation](),
            Linear(config.ffn_width, config.emb_dim),
        )

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.layers(x)
        return out


class TransformerBlock(nn.Module):
    def __init__(self, config: GPT2Config, layer: int) -> None:
        super().__init__()
        self.norm1 = LayerNorm(config)
        self.att = MultiHeadAttention(config, layer)
        self.norm2 = LayerNorm(config)
        self.ff = FeedForward(config)
        self.drop_resid = nn.Dropout(config.drop_rate)

    def forward(self, x: Tensor, step: Step, layer: int) -> Tensor:
        x = x + self.drop_resid(self.att(self.norm1(x), step, layer))
        out: Tensor = x + self.drop_resid(self.ff(self.norm2(x)))
        return out


class GPTModel(Decoder):
    EMBEDDING, BLOCKS, HEAD = "tok_emb", "trf_blocks", "out_head"
    config: GPT2Config

    def __init__(self, config: GPT2Config | Mapping[str, Any]) -> None:
        super().__init__()
        self.config = config = config if isinstance(config, GPT2Config) else build(GPT2Config, config)
        self.tok_emb = Embedding(config.vocab_size, config.emb_dim)
        self.pos_emb = Embedding(config.context_length, config.emb_dim)
        self.drop_emb = nn.Dropout(config.drop_rate if config.emb_drop_rate is None else config.emb_drop_rate)
        self.trf_blocks = nn.ModuleList(TransformerBlock(config, layer) for layer in range(config.n_layers))
        self.final_norm = LayerNorm(config)
        self.out_head = Linear(config.emb_dim, config.vocab_size, bias=False)
        self.tie()
        if config.tie_embeddings and not self.tok_emb.weight.is_meta:
            for table in (self.tok_emb, self.pos_emb):  # a head of N(0, 1) would start with huge logits
                nn.init.normal_(table.weight, std=0.02)

    def embed(self, tokens: Tensor, step: Step) -> Tensor:
        x: Tensor = self.drop_emb(self.tok_emb(tokens) + self.pos_emb(step.positions))
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.out_head(self.final_norm(hidden))
        return logits.float()
