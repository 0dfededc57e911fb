"""Training code, written apart from isologit's modules: a Llama in complex numbers, and a GPT in nanoGPT's layout."""

import torch
import torch.nn.functional as F

DIM, HEADS, KV_HEADS, HEAD, WIDE, LAYERS, VOCABULARY = 96, 6, 2, 16, 256, 2, 264


def turns(theta, positions):
    angles = torch.outer(torch.arange(positions).float(), 1 / theta ** (torch.arange(0, HEAD, 2) / HEAD))
    return torch.polar(torch.ones_like(angles), angles)


def drawn(shapes):
    random = torch.Generator().manual_seed(0)
    values = {name: torch.randn(shape, generator=random) for name, shape in shapes.items()}
    return {
        name: x / min(x.shape) ** 0.5 if x.ndim == 2 else 0.3 * x + name.endswith("weight")
        for name, x in values.items()
    }


def llama_state():
    block = {"attention.wq": (DIM, DIM), "attention.wo": (DIM, DIM), "attention_norm": (DIM,), "ffn_norm": (DIM,)}
    block |= {"attention.wk": (KV_HEADS * HEAD, DIM), "attention.wv": (KV_HEADS * HEAD, DIM)}
    block |= {"feed_forward.w1": (WIDE, DIM), "feed_forward.w3": (WIDE, DIM), "feed_forward.w2": (DIM, WIDE)}
    shapes = {"tok_embeddings": (VOCABULARY, DIM), "norm": (DIM,), "output": (VOCABULARY, DIM)}
    shapes |= {f"layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in block.items()}
    return drawn({f"{name}.weight": shape for name, shape in shapes.items()})


def attend(q, k, v):
    """Each is (batch, length, heads, size)."""
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    scores = scores + torch.full(scores.shape[-2:], -torch.inf).triu(1)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v).flatten(2)


def llama_logits(state, tokens, table, eps=1e-5):
    def norm(x, name):
        return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * state[f"{name}.weight"]

    def turn(x):
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * table[: x.shape[1], None]).flatten(
            3
        )

    x = state["tok_embeddings.weight"][tokens]
    for n in range(LAYERS):
        w = {
            name.split(".")[-2]: value.T
            for name, value in state.items()
            if name.startswith(f"layers.{n}.") and value.ndim == 2
        }
        h = norm(x, f"layers.{n}.attention_norm")
        q, k, v = ((h @ w[name]).unflatten(-1, (-1, HEAD)) for name in ("wq", "wk", "wv"))
        x = x + attend(turn(q), turn(k), v) @ w["wo"]
        h = norm(x, f"layers.{n}.ffn_norm")
        x = x + (F.silu(h @ w["w1"]) * (h @ w["w3"])) @ w["w2"]
    return norm(x, "norm") @ state["output.weight"].T


def nanogpt_state(bias):
    block = {"ln_1": (DIM,), "ln_2": (DIM,), "attn.c_attn": (3 * DIM, DIM), "attn.c_proj": (DIM, DIM)}
    block |= {"mlp.c_fc": (4 * DIM, DIM), "mlp.c_proj": (DIM, 4 * DIM)}
    modules = {"ln_f": (DIM,)} | {f"h.{n}.{name}": shape for n in range(LAYERS) for name, shape in block.items()}
    shapes = {"wte.weight": (VOCABULARY, DIM), "wpe.weight": (32, DIM)} | {
        f"{name}.weight": shape for name, shape in modules.items()
    }
    shapes |= {f"{name}.bias": shape[:1] for name, shape in modules.items() if bias}
    state = drawn({f"transformer.{name}": shape for name, shape in shapes.items()})
    return state | {"lm_head.weight": state["transformer.wte.weight"]}


def nanogpt_logits(state, tokens):
    def apply(name, x):
        weight, bias = state[f"transformer.{name}.weight"], state.get(f"transformer.{name}.bias")
        return F.linear(x, weight, bias) if weight.ndim == 2 else F.layer_norm(x, (DIM,), weight, bias)

    x = state["transformer.wte.weight"][tokens] + state["transformer.wpe.weight"][: tokens.shape[1]]
    for n in range(LAYERS):
        q, k, v = apply(f"h.{n}.attn.c_attn", apply(f"h.{n}.ln_1", x)).unflatten(-1, (3, HEADS, HEAD)).unbind(2)
        x = x + apply(f"h.{n}.attn.c_proj", attend(q, k, v))
        x = x + apply(f"h.{n}.mlp.c_proj", F.gelu(apply(f"h.{n}.mlp.c_fc", apply(f"h.{n}.ln_2", x))))
    return apply("ln_f", x) @ state["lm_head.weight"].T
