"""Small random models, written by transformers itself, and plain ways to run and edit them."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

transformers.utils.logging.disable_progress_bar()
transformers.utils.logging.set_verbosity_error()

COMMAND = [sys.executable, "-m", "isologit"]
VOCABULARY, END = 261, 256  # 256 bytes, the end token, and four spare rows
TOKENS = torch.randint(256, (2, 24), generator=torch.Generator().manual_seed(1))
# Six heads over two show a wrong key reorder, and head_dim 16 shows one applied the wrong way round.
_LLAMA = {
    "hidden_size": 48,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-5,
}
SHAPES = {
    "gpt2": {"n_embd": 48, "n_head": 3, "n_layer": 2, "n_positions": 128},
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 8},
    "qwen2": _LLAMA | {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3": _LLAMA | {"tie_word_embeddings": True},
}
LLAMA3 = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def randomise(model, seed=0):
    """Norms and biases too, and large enough that attention is not flat."""
    random = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=random)
            if parameter.ndim == 1:
                parameter.copy_(0.3 * noise + (not name.endswith(("bias", "shift"))))
            else:
                parameter.copy_(1.2 * noise / min(parameter.shape) ** 0.5)
    return model.eval()


def build(family, seed=0, **settings):
    defaults = {"vocab_size": VOCABULARY, "bos_token_id": END, "eos_token_id": END}
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(defaults | SHAPES[family] | settings)))
    return randomise(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"), seed)


def save(folder, family="llama", *, seed=0, dtype=torch.float32, tokenizer=True, shard=None, **settings):
    build(family, seed, **settings).to(dtype).save_pretrained(folder, max_shard_size=shard or "5GB")
    if tokenizer:
        save_tokenizer(folder)
    return Path(folder)


def save_tokenizer(folder):
    core = Tokenizer(models.BPE({char: n for n, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|endoftext|>")
    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}[assistant]"
    tokenizer.save_pretrained(folder)


def upstream(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def upstream_logits(folder, tokens=TOKENS):
    return upstream(folder)(torch.as_tensor(tokens)).logits


def upstream_greedy(folder, prompt, count):
    ids = torch.tensor([prompt])
    spare = list(range(END + 1, VOCABULARY))
    out = upstream(folder).generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, suppress_tokens=spare
    )
    return out[0, len(prompt) :].tolist()


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    return subprocess.run([*launcher, *map(str, arguments)], capture_output=True, text=True, timeout=300)


def assert_close(actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual).detach(), torch.as_tensor(expected).detach(), rtol=0, atol=1e-4)


def edit_json(path, remove=(), **changes):
    content = json.loads(Path(path).read_text())
    Path(path).write_text(json.dumps({key: value for key, value in content.items() if key not in remove} | changes))


def edit_manifest_config(folder, **changes):
    path = Path(folder) / "isologit.json"
    edit_json(path, config=json.loads(path.read_text())["config"] | changes)


def weights(folder):
    return {name: t.clone() for path in Path(folder).glob("model*.safetensors") for name, t in load_file(path).items()}


def edit_weights(folder, change):
    """`change` edits the dictionary in place, or returns a new one."""
    tensors = weights(folder)
    changed = change(tensors)
    tensors = changed if isinstance(changed, dict) else tensors
    (Path(folder) / "model.safetensors").unlink()
    save_file(
        {name: t.contiguous().clone() for name, t in tensors.items()},
        Path(folder) / "model.safetensors",
        {"format": "pt"},
    )


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


class PlainSession:
    """An export as any client would run it, with none of isologit's runtime."""

    def __init__(self, folder, make=None):
        path = str(Path(folder) / "model.onnx")
        self.session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
        self.past = [value for value in self.session.get_inputs() if value.name.startswith("past")]
        self.evaluate = make(path).run if make else self.session.run
        self.cache = None

    def __call__(self, tokens, mask=None):
        """`mask` covers the cached tokens too."""
        tokens = np.asarray(tokens, np.int64)
        if self.cache is None:
            dtype = np.float16 if "16" in self.past[0].type else np.float32
            self.cache = [np.zeros((len(tokens), v.shape[1], 0, v.shape[3]), dtype) for v in self.past]
        mask = np.ones((len(tokens), self.cache[0].shape[2] + tokens.shape[1])) if mask is None else mask
        cache = {value.name: array for value, array in zip(self.past, self.cache, strict=True)}
        logits, *self.cache = self.evaluate(
            None, {"input_ids": tokens, "attention_mask": np.asarray(mask, np.int64), **cache}
        )
        return torch.from_numpy(logits)
