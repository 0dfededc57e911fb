"""The files by which a folder is recognised."""

MANIFEST = "isologit.json"
CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
META_PARAMS = "params.json"
GENAI_CONFIG = "genai_config.json"
GRAPH = "model.onnx"
