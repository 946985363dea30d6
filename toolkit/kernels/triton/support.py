"""What the kernels cover, and where they can run. This does not import Triton."""

from importlib import metadata, util

# A row of so many channels in fp16 fills one load of 16 bytes.
CHANNEL_STEP = 8
LARGEST_SIDE = 7
# Of a Swin block.
WINDOW = 8
WIDTHS = (32, 64)
HEAD_SIZES = (8, 16)
NAMESPACE, OPERATOR = "toolkit", "swin_block"
"""Of the ONNX node for that block, which a TensorRT plugin runs."""
# Before Ampere, Triton uses no tensor cores and runs out of registers.
OLDEST_CAPABILITY = 8.0


def triton_version() -> str | None:
    """Its distribution has several names."""
    if util.find_spec("triton") is None:
        return None
    names = ("triton", "pytorch-triton", "triton-windows")
    return next((d.version for n in names for d in metadata.distributions(name=n)), "unknown")


def obstacle(capability: str) -> str | None:
    """Why the kernels cannot run on such a GPU here, unless they can."""
    if triton_version() is None:
        return "Triton is not installed"
    if float(capability) < OLDEST_CAPABILITY:
        return f"the kernels need compute capability {OLDEST_CAPABILITY}, not {capability}"
    return None
