"""One small interface over torch, ONNX Runtime and .pt2 archives, and generation on top of it."""
