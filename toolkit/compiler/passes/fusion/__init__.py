"""Puts the layers of any network on the Triton kernels."""
