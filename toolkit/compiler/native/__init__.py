"""Compiles an ONNX graph to machine code for this CPU: read, fuse, lower, schedule and link."""
