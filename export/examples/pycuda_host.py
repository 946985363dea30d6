"""Denoises a CT series that stays on the GPU: python pycuda_host.py MODEL SERIES"""

import sys

import pycuda.autoprimaryctx  # Not autoinit, whose own context cannot be shared.
import pycuda.driver
from pycuda import gpuarray

import toolkit

model, series = sys.argv[1:]
stream = pycuda.driver.Stream()
noisy = gpuarray.to_gpu_async(toolkit.read(series).pixels, stream=stream)

with toolkit.load(model, device="cuda") as denoise:
    clean = denoise.enqueue(noisy, stream=stream)  # Your own kernels can follow on `stream`.
    denoise.wait()  # Raises if the result holds NaN.

print(f"Removed noise of {(noisy.get() - clean.get()).std():.1f} HU from {clean.shape}")
