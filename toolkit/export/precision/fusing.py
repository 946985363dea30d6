"""Which parts of a network may run on the Triton kernels, for a target."""

from collections.abc import Collection

from toolkit import kernels
from toolkit.export import plugin
from toolkit.export.target import Target
from toolkit.gpu.driver import gpu
from toolkit.networks.contract import Contract
from toolkit.networks.waveletdfds import WaveletDFDSNet
from toolkit.spec import Spec

WHOLE = "the network"


def obstacles(
    model: Contract, spec: Spec, target: Target, in_fp16: Collection[str]
) -> dict[str, str | None]:
    """For each part that `target` has a kernel for, why it cannot take it, unless it can."""
    # Not isinstance: a subclass may compute something else.
    if target.product == "onnx" or type(network := model.network) is not WaveletDFDSNet:
        return {}
    for_engine = target.product == "engine"
    if reason := (for_engine and plugin.obstacle(spec)) or kernels.obstacle(gpu().capability):
        return {WHOLE: reason}

    from toolkit.export.rewrites import fused

    found = fused.obstacles(network, in_fp16)
    # TensorRT fuses the convolutions itself.
    return {name: why for name, why in found.items() if not for_engine or name.endswith(".swins")}
