"""Runs in optimum's environment. Reads jobs as JSON on standard input, and prints a result for each."""

import json
import sys

import torch
import transformers
from optimum.onnxruntime import ORTModelForCausalLM


def greedy(folder, rows, count):
    width = max(map(len, rows))
    ids = torch.tensor([[0] * (width - len(row)) + row for row in rows])
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
    model = ORTModelForCausalLM.from_pretrained(folder)
    return model.generate(ids, attention_mask=mask, max_new_tokens=count, do_sample=False, pad_token_id=0)[
        :, width:
    ].tolist()


def logits(folder, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    return model(torch.tensor(tokens)).logits.tolist()


def export(folder, out):
    ORTModelForCausalLM.from_pretrained(folder, export=True).save_pretrained(out)


assert transformers.__version__.startswith("4.")
results = [globals()[name](*arguments) for name, *arguments in json.load(sys.stdin)]
print(json.dumps(results))
