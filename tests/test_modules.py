"""The reference modules on their own."""

import pytest
import tiny
import torch
import torch.nn.functional as F
from tiny import TOKENS, assert_close

import isologit
from isologit.models.config import GPT2Config, ModelArgs
from isologit.models.gpt2 import GPTModel
from isologit.models.layers import product
from isologit.models.llama import RMSNorm, Transformer


@pytest.mark.parametrize("family", tiny.SHAPES)
def test_a_cache_gives_what_one_pass_gives(made, family):
    module, cache = isologit.load(made(family)), isologit.KVCache()
    tokens = TOKENS[:1].repeat(1, 5)
    with torch.no_grad():
        pieces = [module(piece, cache=cache) for piece in tokens.split([3, 2, 1, 113, 1], 1)]
    assert_close(torch.cat(pieces, 1), tiny.upstream_logits(made(family), tokens))


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral"])
def test_padding_anywhere_changes_nothing(made, family):
    module, mask = isologit.load(made(family)), torch.rand(2, 24, generator=torch.Generator().manual_seed(0)) > 0.3
    mask[0, :3] = False
    logits = module(TOKENS, mask)
    assert logits.isfinite().all()
    for row, real in enumerate(mask):
        assert_close(logits[row, real], tiny.upstream_logits(made(family), TOKENS[row, real][None])[0])


def test_casts_and_the_meta_device_leave_rope_exact(made):
    positions = torch.arange(24)[None] * 5
    module = isologit.load(made("llama")).to(torch.bfloat16).float()
    with torch.device("meta"):
        rebuilt = Transformer.from_model_args(module.config)
    rebuilt.to_empty(device="cpu").load_state_dict(module.state_dict())
    expected = tiny.upstream(made("llama"))
    for parameter in expected.parameters():
        parameter.data = parameter.data.bfloat16().float()
    for candidate in (module, rebuilt):
        assert_close(
            candidate(TOKENS[:1], positions=positions),
            expected(TOKENS[:1], torch.ones(1, 24), position_ids=positions).logits,
        )


def test_a_tie_survives_the_meta_device(made):
    module = isologit.load(made("gpt2"), device="meta").to_empty(device="cpu")
    module.load_state_dict(tiny.weights(made("gpt2", "native")))
    assert module.out_head.weight is module.tok_emb.weight
    assert_close(module(TOKENS), tiny.upstream_logits(made("gpt2")))


def test_the_norm_does_not_overflow_in_fp16():
    assert_close(RMSNorm(8, 1e-5).half()(torch.full((1, 8), 300.0).half()).float(), torch.ones(1, 8))


def test_half_precision_gives_fp32_logits(made, family):
    logits = isologit.load(made(family), dtype=torch.bfloat16)(TOKENS)
    assert logits.dtype == torch.float32
    assert (logits - tiny.upstream_logits(made(family))).abs().max() < 0.3


@pytest.mark.parametrize(
    "make",
    [
        lambda: GPTModel(
            {"vocab_size": 256, "context_length": 32, "emb_dim": 32, "n_heads": 2, "n_layers": 2, "qkv_bias": False}
        ),
        lambda: Transformer(ModelArgs(dim=32, n_layers=2, n_heads=4, n_kv_heads=2, vocab_size=256, multiple_of=8)),
    ],
)
def test_it_learns(make):
    torch.manual_seed(0)
    module = make()
    optimiser = torch.optim.AdamW(module.parameters(), 1e-2)
    for _ in range(40):
        loss = F.cross_entropy(module(TOKENS[:, :-1]).flatten(0, 1), TOKENS[:, 1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    assert loss < 1


def test_training_a_loaded_module_leaves_its_file_alone(made):
    before = tiny.contents(made("llama", "native"))
    with torch.no_grad():
        isologit.load(made("llama", "native")).norm.weight.zero_()
    assert tiny.contents(made("llama", "native")) == before
    assert isologit.load(made("llama", "native")).norm.weight.any()


@pytest.mark.parametrize("where", ["drop_rate", "emb_drop_rate", "attn_drop_rate"])
def test_dropout_acts_only_in_training(where):
    rates = {"drop_rate": 0.0, "emb_drop_rate": 0.0, "attn_drop_rate": 0.0, where: 0.5}
    module = GPTModel(GPT2Config(256, 32, 32, 2, 1, **rates))
    assert not torch.equal(module(TOKENS), module(TOKENS))
    assert torch.equal(module.eval()(TOKENS), module(TOKENS))


@pytest.mark.parametrize(("depth_init", "narrow"), [(True, 0.02 / 2**0.5), (False, 0.02 / 6**0.5)])
def test_init_weights(depth_init, narrow):
    module = Transformer(ModelArgs(dim=256, n_layers=3, n_heads=4, vocab_size=512, depth_init=depth_init))
    stds = {"tok_embeddings": 1, "layers.0.attention.wq": 0.02, "layers.0.feed_forward.w1": 0.02, "output": 0.987 / 16}
    stds |= dict.fromkeys(("layers.0.attention.wo", "layers.0.feed_forward.w2", "layers.0.feed_forward.w3"), narrow)
    for name, std in stds.items():
        assert module.get_submodule(name).weight.std().item() == pytest.approx(std, rel=0.03)
    assert module.output.weight.abs().max() <= 3 / 16
    assert ModelArgs(dim=4096, multiple_of=1024, ffn_dim_multiplier=1.3).ffn_width == 14336


@pytest.mark.parametrize("rows", [2, 9, 10])
@pytest.mark.parametrize("tokens", [1, 3])
@torch.no_grad()
def test_the_fast_products(monkeypatch, rows, tokens):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    x, weight, bias = (
        torch.randn(10_000, 1, tokens).permute(1, 2, 0),
        torch.randn(rows, 10_000) / 100,
        torch.randn(rows),
    )
    assert_close(product(x, weight, bias), F.linear(x, weight, bias))


def test_more_tokens_than_positions(made, family):
    with pytest.raises(isologit.InputError, match="128 positions"):
        isologit.load(made(family))(torch.zeros(1, 129, dtype=torch.long))
