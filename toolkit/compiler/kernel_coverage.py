"""Which layers the kernels cover. This does not import Triton."""

from collections.abc import Collection

from torch import nn

from toolkit.compiler.backends import Target
from toolkit.compiler.passes.analysis import is_plain
from toolkit.compiler.passes.manager import folded
from toolkit.compiler.passes.quantization import layers_of
from toolkit.compiler.tensorrt import plugin
from toolkit.gpu.driver import gpu
from toolkit.kernels.triton import support
from toolkit.networks.contract import Contract
from toolkit.networks.swin import SwinBlock
from toolkit.networks.waveletdfds import WaveletDFDSNet
from toolkit.spec import Spec

WHOLE = "the network"


def obstacles(
    model: Contract, spec: Spec, target: Target, in_fp16: Collection[str] | None
) -> dict[str, str | None]:
    """For each part that `target` has a kernel for, why it cannot take it, unless it can.

    `in_fp16` names the layers that are in fp16, and is None for a network in fp32.
    """
    for_engine = target.program_kind == "engine"
    # Not isinstance: a subclass may compute something else.
    has_plugin = in_fp16 is not None and type(model.network) is WaveletDFDSNet
    if target.program_kind == "onnx" or target.device != "cuda" or (for_engine and not has_plugin):
        return {}
    if reason := (for_engine and plugin.obstacle(spec)) or support.obstacle(gpu().capability):
        return {WHOLE: reason}
    # TensorRT fuses the convolutions itself.
    return of_parts(folded(model).network, in_fp16, convolutions=not for_engine)


def of_parts(
    network: nn.Module, in_fp16: Collection[str] | None, *, convolutions: bool = True
) -> dict[str, str | None]:
    """The same for the convolutions and Swin blocks of a folded `network`, on any GPU."""
    found, layers = {}, layers_of(network)
    for name, part in network.named_modules():
        if isinstance(part, SwinBlock):
            reason = _of_block(part)
        elif convolutions and name in layers and isinstance(part, nn.Conv2d | nn.ConvTranspose2d):
            reason = _of_convolution(part)
        else:
            continue
        own = (f"{name}.{layer}".strip(".") for layer in layers_of(part))
        if in_fp16 is not None and not all(layer in in_fp16 for layer in own):
            reason = reason or "it is not in fp16"
        found[name] = reason
    return found


def _of_block(block: SwinBlock) -> str | None:
    width = block.fc2.out_features
    # Folding leaves a norm without weights.
    if not is_plain(block, SwinBlock) or block.norm1.elementwise_affine:
        return "it is not a standard Swin block"
    if width not in support.WIDTHS:
        return f"the Swin kernel covers widths {_listed(support.WIDTHS)}, not {width}"
    if (size := width // block.attn.heads) not in support.HEAD_SIZES:
        return f"the Swin kernel covers heads of {_listed(support.HEAD_SIZES)}, not {size}"
    usual = block.window == support.WINDOW and block.shift in (0, support.WINDOW // 2)
    if not usual or (block.fc1.out_features, block.norm1.eps) != (4 * width, 1e-5):
        return "the Swin kernel covers windows of 8, an MLP ratio of 4 and an epsilon of 1e-5"
    return None


def _of_convolution(conv: nn.Conv2d | nn.ConvTranspose2d) -> str | None:
    settings = conv.kernel_size, conv.stride, conv.dilation, conv.padding, conv.output_padding
    square = all(isinstance(pair, str) or pair[0] == pair[1] for pair in settings)
    side, stride = conv.kernel_size[0], conv.stride[0]
    if conv.groups > 1 or conv.padding_mode != "zeros" or not square or conv._forward_hooks:
        return "the kernel covers square convolutions with zero padding, without groups or hooks"
    if side > support.LARGEST_SIDE or stride > 2:
        return f"the kernel covers sides up to {support.LARGEST_SIDE} and strides up to 2"
    if isinstance(conv, nn.ConvTranspose2d):
        extra = side + conv.output_padding[0] - 2 * int(conv.padding[0])
        if conv.dilation[0] > 1 or extra % stride:
            return "the kernel covers transposed convolutions that multiply the size"
    if conv.in_channels % support.CHANNEL_STEP and conv.in_channels > support.CHANNEL_STEP:
        return f"the kernel covers up to {support.CHANNEL_STEP} input channels, and their multiples"
    return None


def _listed(numbers: tuple[int, ...]) -> str:
    return " and ".join(map(str, numbers))
