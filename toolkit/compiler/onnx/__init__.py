"""Traces a module into an ONNX graph, and tidies that."""
