"""Stops `make gpu` before it starts, if this Python lacks any package or sees no GPU."""

import sys
from importlib.util import find_spec

# What is imported, and its name for pip. Each runtime but PyTorch is optional.
NEEDED = {
    "cuda.bindings": "cuda-bindings",
    "filelock": "filelock",
    "msgspec": "msgspec",
    "numpy": "numpy",
    "onnx": "onnx",
    "onnx_ir": "onnx-ir",
    "onnxscript": "onnxscript",
    "PIL": "pillow",
    "platformdirs": "platformdirs",
    "psutil": "psutil",
    "pydicom": "pydicom",
    "pynvml": "nvidia-ml-py",
    "pytest": "pytest",
    "pywt": "pywavelets",
    "rich": "rich",
    "safetensors": "safetensors",
    "scipy": "scipy",
    "torch": "torch",
    "triton": "triton",
    "typer": "typer",
    "xdist": "pytest-xdist",
}


def is_installed(module: str) -> bool:
    return bool(find_spec(module.partition(".")[0]) and find_spec(module))


if __name__ == "__main__":
    if missing := [package for module, package in NEEDED.items() if not is_installed(module)]:
        sys.exit(
            f"make gpu needs packages that this Python lacks: {', '.join(missing)}.\n"
            f"Install them: {sys.executable} -m pip install {' '.join(missing)}"
        )

    import torch

    if not torch.cuda.is_available():
        sys.exit(
            f"make gpu needs an NVIDIA GPU, and torch {torch.__version__} sees none.\n"
            "Run it on a machine with a GPU, its driver and a CUDA build of torch."
        )
