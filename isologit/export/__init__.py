"""Capture of the reference modules, lowering to ONNX, and quantisation."""
