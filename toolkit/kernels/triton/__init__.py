"""Fused GPU kernels on (N, H, W, C) maps, in fp16 or with the accuracy of fp32."""
