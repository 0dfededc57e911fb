"""Decoding on ONNX Runtime, with every tensor bound in place on the device."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from isologit.errors import InputError
from isologit.formats.dtypes import Array
from isologit.runtime.sessions import open_session, runtime_errors

PAST, PRESENT = "past_key_values", "present"
_USUAL_INPUTS = ("input_ids", "attention_mask", "position_ids", "num_logits_to_keep")


def has_fused_attention(model: onnx.ModelProto) -> bool:
    return any(node.op_type == "GroupQueryAttention" for node in model.graph.node)


def gives_all_logits(model: onnx.ModelProto) -> bool:
    shapes = (output.type.tensor_type.shape.dim for output in model.graph.output if output.name == "logits")
    return not any(len(dims) == 3 and dims[1].dim_value == 1 for dims in shapes)


def onnx_runner(path: Path, model: onnx.ModelProto, device: str, head_size: int) -> "GrowingRunner":
    return (InPlaceRunner if has_fused_attention(model) else GrowingRunner)(path, model, device, head_size)


class GrowingRunner:
    """For graphs that return a longer cache from each step. It stays on the device between steps."""

    replays = False

    def __init__(self, path: Path, model: onnx.ModelProto, device: str, head_size: int) -> None:
        self.device, self.all_logits = device, gives_all_logits(model)
        weights = {tensor.name for tensor in model.graph.initializer}
        self.inputs = {value.name: value.type.tensor_type for value in model.graph.input if value.name not in weights}
        self.outputs = {value.name: value.type.tensor_type for value in model.graph.output}
        self.past = [name for name, kind in self.inputs.items() if name.startswith(PAST) and len(kind.shape.dim) == 4]
        unknown = [name for name in self.inputs if name not in (*_USUAL_INPUTS, *self.past)]
        if unknown or "logits" not in self.outputs or not self.past:
            problem = f"has the input {unknown[0]!r}" if unknown else "lacks logits or a KV cache"
            raise InputError(f"{path} {problem}. Export it as a decoder with a cache (text-generation-with-past).")
        self.head_size = self.inputs[self.past[0]].shape.dim[3].dim_value or head_size
        # Another tool's graph may copy to the host, which capture forbids.
        self.replays = self.replays and device == "cuda" and model.producer_name == "isologit"
        self.session = open_session(path, device, cuda_graph=self.replays)
        self.provider = self.session.get_providers()[0]
        self.uncaptured = ort.RunOptions()
        self.uncaptured.add_run_config_entry("gpu_graph_id", "-1")

    def cache_shape(self, name: str, batch: int, length: int) -> list[int]:
        return [batch, self.inputs[name].shape.dim[1].dim_value, length, self.head_size]

    def reset(self, batch: int, capacity: int) -> None:
        self.mask: Array = np.zeros((batch, 0), np.int64)
        self.cache = {
            name: ort.OrtValue.ortvalue_from_shape_and_type(
                self.cache_shape(name, batch, 0), self.inputs[name].elem_type, self.device
            )
            for name in self.past
        }

    def feed(self, tokens: Array, mask: Array | None = None, last_only: bool = False) -> Array:
        self.mask = np.concatenate((self.mask, np.ones_like(tokens) if mask is None else mask), 1)
        binding = self.session.io_binding()
        binding.bind_output("logits")
        for name, value in self.cache.items():
            binding.bind_ortvalue_input(name, value)
            binding.bind_output(name.replace(PAST, PRESENT), self.device)
        logits, *present = self.run(binding, tokens, self.mask)
        self.cache = dict(zip(self.past, present, strict=True))
        return np.asarray(logits.numpy(), np.float32)

    def rewind(self, count: int) -> None:
        self.mask[:, self.mask.shape[1] - count :] = 0

    def step_inputs(self, tokens: Array, mask: Array, length: int) -> dict[str, Array]:
        offered = {"input_ids": tokens, "attention_mask": mask, "num_logits_to_keep": np.array(tokens.shape[1])}
        if "position_ids" in self.inputs:
            offered["position_ids"] = (mask[:, :length].cumsum(1) - 1).clip(0)[:, -tokens.shape[1] :]
        return {name: np.array(values, np.int64, order="C") for name, values in offered.items() if name in self.inputs}

    def run(self, binding: ort.IOBinding, tokens: Array, mask: Array) -> list[ort.OrtValue]:
        inputs = self.step_inputs(tokens, mask, mask.shape[1])
        with runtime_errors("run"):
            for name, values in inputs.items():
                binding.bind_cpu_input(name, values)
            self.session.run_with_iobinding(binding, self.uncaptured)
        return list(binding.get_outputs())


class InPlaceRunner(GrowingRunner):
    """For fused attention: past and present are one buffer, and a decode step has fixed shapes and addresses.

    On CUDA that step is captured once and replayed. The code is the same on the CPU.
    """

    replays = True
    shape = (0, 0)
    graph_count = 0

    def reset(self, batch: int, capacity: int) -> None:
        self.length = 0
        self.mask = np.zeros((batch, capacity), np.int64)
        if self.shape == (batch, capacity):
            return
        self.shape = (batch, capacity)
        self.cache = {}
        for name in self.past:
            # Zeros of the right width stand for any type; numpy's bfloat16 cannot cross into ONNX Runtime.
            blank = np.float32 if self.inputs[name].elem_type == onnx.TensorProto.FLOAT else np.float16
            self.cache[name] = self.on_device(np.zeros(self.cache_shape(name, batch, capacity), blank))
        self.prefill, self.decode = self.session.io_binding(), self.session.io_binding()
        self.prefill.bind_output("logits")
        for binding in (self.prefill, self.decode):
            for name, value in self.cache.items():
                place = (self.device, 0, self.inputs[name].elem_type, value.shape(), value.data_ptr())
                binding.bind_input(name, *place)
                binding.bind_output(name.replace(PAST, PRESENT), *place)
        self.fixed: dict[str, ort.OrtValue] = {}
        self.graph_count += 1  # a captured graph holds the old buffers' addresses
        self.captured = ort.RunOptions()
        self.captured.add_run_config_entry("gpu_graph_id", str(self.graph_count))

    def on_device(self, array: Array) -> ort.OrtValue:
        return ort.OrtValue.ortvalue_from_numpy(array, self.device, 0)

    def feed(self, tokens: Array, mask: Array | None = None, last_only: bool = False) -> Array:
        start, self.length = self.length, self.length + tokens.shape[1]
        self.mask[:, start : self.length] = 1 if mask is None else mask
        if start == 0 or tokens.shape[1] > 1:  # a mask as wide as the cache is wrong for a batch of prompts
            self.prefill.bind_output("logits")
            logits = self.run(self.prefill, tokens, self.mask[:, : self.length])[0].numpy()
            self.logit_layout = (logits.shape[-1], logits.dtype)
            return np.asarray(logits, np.float32)

        inputs = self.step_inputs(tokens, self.mask, self.length)
        if not self.fixed:
            vocabulary, dtype = self.logit_layout
            self.logits = self.on_device(np.zeros((len(tokens), 1, vocabulary), dtype))
            self.decode.bind_ortvalue_output("logits", self.logits)
            self.fixed = {name: self.on_device(values.copy()) for name, values in inputs.items()}
            for name, value in self.fixed.items():
                self.decode.bind_ortvalue_input(name, value)
        for name, value in self.fixed.items():
            value.update_inplace(inputs[name])
        with runtime_errors("run"):
            self.decode.synchronize_inputs()
            self.session.run_with_iobinding(self.decode, self.captured)
        return np.asarray(self.logits.numpy(), np.float32)

    def rewind(self, count: int) -> None:
        self.length -= count
        self.mask[:, self.length :] = 0
