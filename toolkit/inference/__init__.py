"""The Denoiser: a model on a runtime, for images of any size."""
