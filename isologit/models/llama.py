"""Llama, under the names of Meta's, torchtitan's and ezpz's `Transformer`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isologit.models.attention import AttentionSpec, Step
from isologit.models.config import ModelArgs
from isologit.models.decoder import Decoder
from isologit.models.layers import ACTIVATIONS, Embedding, Linear
from isologit.models.rope import Rope


class RMSNorm(nn.Module):
    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(dim))

    def forward(self, x: Tensor) -> Tensor:
        # In fp32, because the square of 300 is already beyond fp16.
        return F.rms_norm(x.float(), self.weight.shape, eps=self.eps).type_as(x) * self.weight


class Attention(nn.Module):
    def __init__(self, args: ModelArgs, rope: Rope, window: int | None) -> None:
        super().__init__()
        self.spec = AttentionSpec(args.head_size, args.head_size**-0.5, rope, window)
        self.drop_rate = args.attn_drop_rate
        self.wq = Linear(args.dim, args.n_heads * args.head_size, args.qkv_bias)
        self.wk = Linear(args.dim, args.kv_heads * args.head_size, args.qkv_bias)
        self.wv = Linear(args.dim, args.kv_heads * args.head_size, args.qkv_bias)
        self.wo = Linear(args.n_heads * args.head_size, args.dim, args.out_bias)
        self.q_norm = RMSNorm(args.head_size, args.norm_eps) if args.qk_norm else None
        self.k_norm = RMSNorm(args.head_size, args.norm_eps) if args.qk_norm else None

    def forward(self, x: Tensor, step: Step, layer: int) -> Tensor:
        q, k, v = self.wq(x), self.wk(x), self.wv(x)  # (batch, length, heads x head_dim)
        if self.q_norm and self.k_norm:
            q = self.q_norm(q.unflatten(-1, (-1, self.spec.head_dim))).flatten(2)
            k = self.k_norm(k.unflatten(-1, (-1, self.spec.head_dim))).flatten(2)
        out: Tensor = self.wo(step.attend(q, k, v, self.spec, layer, self.drop_rate if self.training else 0.0))
        return out


class FeedForward(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.w1 = Linear(args.dim, args.ffn_width, args.mlp_bias)
        self.w2 = Linear(args.ffn_width, args.dim, args.mlp_bias)
        self.w3 = Linear(args.dim, args.ffn_width, args.mlp_bias)
        self.activation = ACTIVATIONS[args.activation]()

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.w2(self.activation(self.w1(x)) * self.w3(x))
        return out


class TransformerBlock(nn.Module):
    def __init__(self, args: ModelArgs, rope: Rope, window: int | None) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(args.dim, args.norm_eps)
        self.attention = Attention(args, rope, window)
        self.ffn_norm = RMSNorm(args.dim, args.norm_eps)
        self.feed_forward = FeedForward(args)

    def forward(self, x: Tensor, step: Step, layer: int) -> Tensor:
        x = x + self.attention(self.attention_norm(x), step, layer)
        out: Tensor = x + self.feed_forward(self.ffn_norm(x))
        return out


class Transformer(Decoder):
    EMBEDDING, BLOCKS, HEAD = "tok_embeddings", "layers", "output"
    config: ModelArgs

    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.config = args
        self.rope = Rope(args.head_size, args.rope_theta, args.rope_scaling)
        self.tok_embeddings = Embedding(args.vocab_size, args.dim)
        self.layers = nn.ModuleList(TransformerBlock(args, self.rope, args.window(n)) for n in range(args.n_layers))
        self.norm = RMSNorm(args.dim, args.norm_eps)
        self.output = Linear(args.dim, args.vocab_size, bias=False)
        self.tie()
        if not self.output.weight.is_meta:
            self.init_weights()

    @classmethod
    def from_model_args(cls, args: ModelArgs) -> "Transformer":
        return cls(args)

    def embed(self, tokens: Tensor, step: Step) -> Tensor:
        x: Tensor = self.tok_embeddings(tokens)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.output(self.norm(hidden))
        return logits.float()

    def init_weights(self) -> None:
        """Draw every parameter afresh. A tied matrix gets the head's distribution."""
        args = self.config
        for name, parameter in self.named_parameters():
            if parameter.ndim == 1:
                nn.init.constant_(parameter, 0.0 if name.endswith(".bias") else 1.0)
        nn.init.normal_(self.tok_embeddings.weight)
        for layer, block in enumerate(self.layers):
            narrow = 0.02 / (2 * (layer + 1 if args.depth_init else args.n_layers)) ** 0.5
            for name, module in block.named_modules():
                if isinstance(module, nn.Linear):
                    nn.init.trunc_normal_(module.weight, std=narrow if name.endswith(("wo", "w2", "w3")) else 0.02)
        std = args.dim**-0.5
        nn.init.trunc_normal_(self.output.weight, std=std, a=-3 * std, b=3 * std)
