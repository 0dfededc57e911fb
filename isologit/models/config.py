"""The settings of the reference modules. This file does not import torch."""

from dataclasses import dataclass
from typing import Annotated, Literal

from isologit.errors import InputError
from isologit.models.settings import Fraction, Heads, Layers, NonNegative, Positions, Positive, Vocabulary, Width

Activation = Literal["gelu_tanh", "gelu", "silu", "relu"]


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise InputError(f"{problem}. Correct the config.")


@dataclass(frozen=True)
class GPT2Config:
    vocab_size: Vocabulary = 50257
    context_length: Positions = 1024
    emb_dim: Width = 768
    n_heads: Heads = 12
    n_layers: Layers = 12
    drop_rate: Fraction = 0.1
    qkv_bias: bool = True
    hidden_dim: Width | None = None
    activation: Activation = "gelu_tanh"
    norm_eps: Fraction = 1e-5
    scale_attention: bool = True
    scale_by_inverse_layer: bool = False
    tie_embeddings: bool = True
    emb_drop_rate: Fraction | None = None  # both default to drop_rate
    attn_drop_rate: Fraction | None = None

    def __post_init__(self) -> None:
        _require(self.emb_dim % self.n_heads == 0, f"{self.n_heads} heads do not divide the width {self.emb_dim}")

    @property
    def dim(self) -> int:
        return self.emb_dim

    @property
    def kv_heads(self) -> int:
        return self.n_heads

    @property
    def head_size(self) -> int:
        return self.emb_dim // self.n_heads

    @property
    def ffn_width(self) -> int:
        return self.hidden_dim or 4 * self.emb_dim

    def window(self, layer: int) -> int | None:
        return None


@dataclass(frozen=True)
class RopeScaling:
    """The keys are Hugging Face's."""

    rope_type: Literal["linear", "llama3", "yarn"]
    factor: Positive
    original_max_position_embeddings: Positions | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    attention_factor: Positive | None = None
    mscale: NonNegative | None = None
    mscale_all_dim: NonNegative | None = None
    beta_fast: NonNegative | None = None
    beta_slow: NonNegative | None = None
    truncate: bool | None = None

    def __post_init__(self) -> None:
        if self.rope_type != "linear":
            _require(bool(self.original_max_position_embeddings), "RoPE needs original_max_position_embeddings")
        if self.rope_type == "llama3":
            low, high = self.low_freq_factor, self.high_freq_factor
            _require(bool(low and high and low <= high), "llama3 RoPE needs low_freq_factor <= high_freq_factor")


@dataclass(frozen=True)
class ModelArgs:
    """Llama, and the relatives that differ from it only by an option."""

    dim: Width = 4096
    n_layers: Layers = 32
    n_heads: Heads = 32
    n_kv_heads: Heads | None = None
    vocab_size: Vocabulary = 32000
    multiple_of: Width = 256
    ffn_dim_multiplier: Annotated[float, 1e-6, 64.0] | None = None
    norm_eps: Fraction = 1e-5
    rope_theta: Annotated[float, 1.001, 1e15] = 10000.0
    max_seq_len: Positions = 32768
    depth_init: bool = True
    hidden_dim: Width | None = None  # the exact feed-forward width; overrides the two settings that derive it
    head_dim: Annotated[int, 2, 4096] | None = None
    rope_scaling: RopeScaling | None = None
    activation: Activation = "silu"
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    sliding_window: Positions | None = None
    sliding_layers: tuple[Annotated[int, 0, 1023], ...] | None = None  # None: all of them
    tie_embeddings: bool = False
    attn_drop_rate: Fraction = 0.0

    def __post_init__(self) -> None:
        _require(self.n_heads % self.kv_heads == 0, f"{self.kv_heads} key heads do not divide {self.n_heads} heads")
        _require(bool(self.head_dim) or self.dim % self.n_heads == 0, f"{self.n_heads} heads do not divide {self.dim}")
        _require(self.head_size % 2 == 0, f"RoPE turns channels in pairs, and head_dim is {self.head_size}")

    @property
    def context_length(self) -> int:
        return self.max_seq_len

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.dim // self.n_heads

    @property
    def ffn_width(self) -> int:
        derived = int(int(8 * self.dim / 3) * (self.ffn_dim_multiplier or 1))
        return self.hidden_dim or derived + -derived % self.multiple_of

    def window(self, layer: int) -> int | None:
        """How many tokens a query sees in this layer, itself included; None if all."""
        return self.sliding_window if self.sliding_layers is None or layer in self.sliding_layers else None


Config = GPT2Config | ModelArgs
