"""The kernels against PyTorch: on the GPU if there is one, or else in Triton's interpreter."""

import copy

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import nn

from helpers import contract
from toolkit.compiler.passes import attention
from toolkit.models import resolve
from toolkit.networks.contract import Contract
from toolkit.networks.swin import SwinBlock
from toolkit.simulation.scenes import scene

pytest.importorskip("triton")

import triton

from toolkit.compiler.passes.fusion.layers import Convolution, Fusion, KernelContract, SwinBlocks
from toolkit.kernels.triton import autotune

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Of the largest value. fp16 rounds to 0.0005 of it.
SHARES = {"fp16": 2e-3, "fp32": 4e-6}
precisions = pytest.mark.parametrize("precision", SHARES)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def check(monkeypatch):
    """Holds a module of one kernel to what is expected, at each of the kernel's tile sizes."""

    def check(module, expected, *inputs, share=None, **others):
        launches = []
        monkeypatch.setattr(autotune, "run", lambda call: launches.append(call) or call.output)
        module.feeds_kernels = True
        others = {name: x.to(DEVICE) for name, x in others.items()}
        output = module.to(DEVICE)(*(x.to(DEVICE) for x in inputs), **others)
        assert output.shape == expected.shape
        (launch,) = launches
        for tile in launch.tiles:
            output.fill_(torch.nan)
            try:
                launch.run(tile)
            except triton.OutOfResources:
                assert tile is not launch.tiles[0]
                continue
            limit = (share or SHARES[module.precision]) * expected.abs().max()
            assert (output.cpu() - expected).abs().max() <= limit, tile

    return check


def on_kernel(block, precision):
    attention.fold(block := copy.deepcopy(block))
    return SwinBlocks([block], precision)


def exactly(module, x):
    return copy.deepcopy(module).double()(x.double())


@precisions
@pytest.mark.parametrize(
    ("width", "heads", "shift", "shape"),
    [
        (64, 8, 4, (2, 16, 24)),
        (64, 4, 0, (1, 8, 8)),
        (32, 4, 0, (3, 8, 16)),
        (32, 2, 4, (1, 24, 8)),
    ],
)
def test_the_swin_kernel_matches_its_block(check, width, heads, shift, shape, precision):
    block = SwinBlock(width, heads, 8, shift)
    for name, parameter in block.named_parameters():
        parameter.add_((1 if "position" in name else 0.1) * torch.randn_like(parameter))
    x = torch.randn(*shape, width)
    check(on_kernel(block, precision), exactly(block, x), x)


@precisions
@pytest.mark.parametrize("index", [0, 1])
def test_the_swin_kernel_matches_the_shipped_blocks_on_what_they_see(check, index, precision):
    model, seen = resolve("ct-dfds").module, []
    block = model.network.stages[1].swins[index]
    hook = block.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(torch.from_numpy(scene((1, 1, 32, 32), 1)))
    hook.remove()
    check(on_kernel(block, precision), exactly(block, seen[0]), seen[0])


@pytest.mark.parametrize(("precision", "limit"), [("fp16", 6e-5), ("fp32", 1e-6)])
def test_gelu_is_as_close_as_it_says(precision, limit):
    """Norms, weights and biases are set so that a block adds GELU of 64 chosen values to 0."""
    block = SwinBlock(64, 8, 8, 0)
    for values in (torch.linspace(-6, 0.1, 64), -torch.logspace(0, 4.5, 64)):
        for parameter in block.parameters():
            parameter.zero_()
        block.fc1.bias[:64], block.fc2.weight[:, :64] = values, torch.eye(64)
        output = on_kernel(block, precision).to(DEVICE)(torch.zeros(1, 8, 8, 64, device=DEVICE))
        expected = F.gelu(values.double())
        rounding = expected.abs() * 2**-11 * (precision == "fp16")
        assert ((output[0, 0, 0].cpu() - expected).abs() - rounding).max() < limit


LAYERS = {
    "3x3": (nn.Conv2d(64, 64, 3, padding=1), (2, 5, 70)),
    "1x1, wider than a tile": (nn.Conv2d(24, 96, 1, bias=False), (1, 3, 9)),
    "5x5 without padding": (nn.Conv2d(16, 8, 5), (1, 9, 12)),
    "even, padded to the same size": (nn.Conv2d(8, 16, 2, padding="same"), (1, 5, 6)),
    "dilated": (nn.Conv2d(16, 32, 3, padding=3, dilation=3), (2, 11, 9)),
    "strided": (nn.Conv2d(32, 48, 3, 2, 1), (1, 9, 14)),
    "from an image": (nn.Conv2d(1, 32, 6, 2, 2), (2, 10, 12)),
    "from colours, dilated": (nn.Conv2d(3, 16, 3, padding=2, dilation=2), (1, 7, 9)),
    "to an image": (nn.Conv2d(48, 1, 3, padding=1), (1, 4, 9)),
    "transposed 2x2": (nn.ConvTranspose2d(48, 32, 2, 2), (2, 3, 5)),
    "transposed 3x3": (nn.ConvTranspose2d(16, 24, 3, 2, 1, 1), (1, 5, 4)),
    "transposed 4x4, growing": (nn.ConvTranspose2d(16, 8, 4, 2), (1, 3, 4)),
}


@precisions
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
def test_the_convolution_kernel_matches_its_layer(check, name, precision):
    layer, (n, h, w) = LAYERS[name]
    layer.reset_parameters()
    x = torch.randn(n, layer.in_channels, h, w)
    check(Convolution(layer, precision, Fusion()), exactly(layer, x), x)


@precisions
@pytest.mark.parametrize("first", [16, 8])
def test_a_convolution_concatenates_shuffles_activates_and_adds(check, first, precision):
    layer, x = nn.Conv2d(32, 32, 3, padding=1), torch.randn(2, 32, 5, 7)
    skip, slopes = torch.randn(1, 8, 10, 14), torch.randn(8)
    fusion = Fusion(concatenates=True, shuffle=2, before_skip=slopes, after_skip=torch.zeros(1))
    expected = (F.prelu(F.pixel_shuffle(exactly(layer, x), 2), slopes.double()) + skip).relu()
    kernel = Convolution(layer, precision, fusion)
    check(kernel, expected, x[:, :first], beside=x[:, first:], skip=skip)


@pytest.mark.parametrize("size", [1e-7, 1e7])
def test_weights_beyond_the_range_of_fp16_keep_the_accuracy_of_fp32(check, size):
    layer, x = nn.Conv2d(16, 16, 3, bias=False), torch.randn(1, 16, 4, 4)
    layer.weight.mul_(size)
    check(Convolution(layer, "fp32", Fusion()), exactly(layer, x), x)


@precisions
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -1e5])
def test_relu_hides_neither_nan_nor_overflow(precision, value):
    x = torch.zeros(1, 16, 8, 8, device=DEVICE)
    x[0, 0, 4, 4] = value
    relu = Fusion(before_skip=torch.zeros(1))
    output = Convolution(nn.Conv2d(16, 16, 3, padding=1), precision, relu).to(DEVICE)(x)
    assert (~output.isfinite()).sum() == 9 * 16


@pytest.mark.parametrize("predicts_noise", [False, True])
@pytest.mark.parametrize("shape", [(2, 1, 21, 19), (1, 3, 16, 32)])
def test_scaling_and_padding_match_the_contract(shape, predicts_noise):
    # A mean over a wide square shows what was put in the padding and beyond the edge.
    network = nn.AvgPool2d(7, 1, 3)
    spec = replace(contract(network).spec, multiple=16, predicts_noise=predicts_noise)
    image = 1500 * torch.randn(shape)
    image[..., :12, :11] = -2000
    output = KernelContract(network, spec)(image.to(DEVICE)).cpu()
    assert (output - Contract(network, spec)(image)).abs().max() < 2e-3
    kept = (image < -1024) | (image > 3071)
    assert torch.equal(output[kept], image[kept])
