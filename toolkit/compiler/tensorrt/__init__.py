"""Compiles an ONNX graph into a TensorRT engine."""
