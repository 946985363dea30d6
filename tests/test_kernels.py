"""The kernels against PyTorch: on the GPU if there is one, or else in Triton's interpreter."""

import copy

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace

from helpers import assert_within, contract, tiny_network
from toolkit.budget import DEFAULT_HU
from toolkit.export.rewrites import attention
from toolkit.export.rewrites.products import halves, layers_of
from toolkit.export.rewriting import rewrite
from toolkit.images.phantom import phantom
from toolkit.images.scenes import scene
from toolkit.models import resolve
from toolkit.networks.contract import Contract
from toolkit.networks.swin import SwinBlock
from toolkit.networks.wavelet import DWT, IDWT
from toolkit.runtimes.torch import Eager, true_fp32
from toolkit.spec import Reduction

pytest.importorskip("triton")

from toolkit.export.rewrites import fused
from toolkit.kernels import conv, swin

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def run(kernel, *tensors, **options):
    options = {k: v.to(DEVICE) if torch.is_tensor(v) else v for k, v in options.items()}
    return kernel(*(tensor.to(DEVICE) for tensor in tensors), **options).run().float().cpu()


def assert_close(output, expected, share=2e-3):
    """`share` is of the largest value: fp16 rounds to 0.0005 of it."""
    assert output.shape == expected.shape
    assert (output - expected).abs().max() <= share * expected.abs().max()


def packed(block):
    attention.fold(block := copy.deepcopy(block))
    return swin.pack(block)


def nchw(x):
    return x.float().permute(0, 3, 1, 2)


@pytest.mark.parametrize("shift", [0, 4])
@pytest.mark.parametrize(
    ("width", "heads", "shape"),
    [(64, 8, (2, 16, 24)), (64, 4, (1, 8, 8)), (32, 4, (3, 8, 16)), (32, 2, (1, 24, 8))],
)
def test_the_swin_kernel_matches_its_block(width, heads, shape, shift):
    block = SwinBlock(width, heads, 8, shift)
    for name, parameter in block.named_parameters():
        parameter.add_((1 if "position" in name else 0.1) * torch.randn_like(parameter))
    x = torch.randn(*shape, width).half()
    assert_close(run(swin.swin_block, x, *packed(block)), block(x.float()))


@pytest.mark.parametrize("index", [0, 1])
def test_the_swin_kernel_matches_the_shipped_blocks_on_what_they_see(index):
    model, seen = resolve("ct-dfds").module, []
    block = model.network.stages[1].swins[index]
    block.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(torch.from_numpy(scene((2, 1, 32, 48), 1)))
    x = seen[0].half().contiguous()
    assert_close(run(swin.swin_block, x, *packed(block)), block(x.float()))


def test_gelu_is_as_close_as_it_says():
    """Norms, weights and biases are set so that a block adds GELU of 64 chosen values to 0."""
    block, worst = SwinBlock(64, 8, 8, 0), 0
    for values in (torch.linspace(-6, 0.1, 64), -torch.logspace(0, 4.5, 64)):
        for parameter in block.parameters():
            parameter.zero_()
        block.fc1.bias[:64], block.fc2.weight[:, :64] = values, torch.eye(64)
        output = run(swin.swin_block, torch.zeros(1, 8, 8, 64).half(), *packed(block))
        rounding = F.gelu(values).abs() * 2**-11
        worst = max(worst, ((output[0, 0, 0] - F.gelu(values)).abs() - rounding).max())
    assert worst < 6e-5


@pytest.mark.parametrize(("width", "shape"), [(64, (2, 16, 24)), (32, (1, 8, 8)), (32, (3, 8, 35))])
def test_convolutions_match_with_relu_skip_and_concatenation(width, shape):
    x, other = torch.randn(2, *shape, width).half()
    one, two = (torch.nn.Conv2d(n * width, width, 3, padding=1) for n in (1, 2))
    plain = one(nchw(x))
    assert_close(nchw(run(conv.conv3, x, *conv.pack(one), relu=True)), plain.relu())
    assert_close(nchw(run(conv.conv3, x, *conv.pack(one), skip=other)), plain + nchw(other))
    joined = two(torch.cat([nchw(x), nchw(other)], 1))
    assert_close(nchw(run(conv.conv3, x, *conv.pack(two, 2), beside=other)), joined)


def test_relu_does_not_hide_nan():
    x = torch.zeros(1, 8, 8, 32).half()
    x[0, 4, 4, 0] = torch.nan
    output = run(conv.conv3, x, *conv.pack(torch.nn.Conv2d(32, 32, 3)), relu=True)
    assert output.isnan().sum() == 9 * 32


@pytest.mark.parametrize(("width", "shape"), [(64, (2, 1, 32, 48)), (32, (1, 1, 16, 16))])
def test_the_ends_match_the_wavelet_and_its_convolution(width, shape):
    image, dwt, idwt = torch.randn(shape), DWT(), IDWT()
    head, tail = torch.nn.Conv2d(4, width, 3, padding=1), torch.nn.Conv2d(width, 4, 3, padding=1)
    x = run(conv.head, image, *conv.pack_head(head, dwt.filters))
    assert_close(nchw(x), head(dwt(image)))
    output = run(conv.tail, x.half(), *conv.pack_tail(tail, idwt.filters))
    assert_close(output, idwt(tail(nchw(x))))


def on_kernels(model, images, in_fp32=()):
    """Return the output with every part on its kernel that can be, and why the others are not."""
    layers = dict.fromkeys(layers_of(model.network).keys() - set(in_fp32), "fp16")
    found = fused.obstacles(model.network, layers)
    parts = tuple(part for part, reason in found.items() if reason is None)
    reduction = Reduction(
        budget=DEFAULT_HU, data_slices=0, layers=layers, held_back={}, fused=parts
    )
    spec = replace(model.spec, precision="fp16", reduction=reduction)
    module = rewrite(Contract(model.network, spec), images.shape, for_cpu=False, mix=halves(layers))
    with true_fp32(DEVICE):
        output = module.to(DEVICE)(torch.from_numpy(images).to(DEVICE))
    return output.cpu().numpy(), {part: reason for part, reason in found.items() if reason}


def test_the_shipped_model_runs_wholly_on_kernels_within_its_budget():
    model, images = resolve("ct-dfds").module, scene((2, 1, 29, 45), 2)
    output, left = on_kernels(model, images)
    assert not left
    assert_within(output, Eager(model).run(images), 0.5)


@pytest.mark.parametrize(
    ("arguments", "in_fp32", "left", "reason"),
    [
        ({"width": 24}, (), 11, "widths 32 and 64, not 24"),
        ({"heads": 8}, (), 3, "heads of 8 and 16, not 4"),
        ({"wavelet": "db2", "nt": 0}, (), 2, "only Haar's"),
        ({"dwt": False, "channels": 3, "nt": 0}, (), 2, "only Haar's"),
        ({"nc": 0}, ("stages.1.swins.0.fc1",), 1, "stages.1.swins.0.fc1 is not in fp16"),
        ({"nt": 1}, ("stages.0.fuse", "stages.2.convs.0.conv2", "tail"), 3, "is not in fp16"),
    ],
)
def test_what_no_kernel_covers_uses_the_ordinary_layer(arguments, in_fp32, left, reason):
    model = contract(tiny_network(**{"width": 32} | arguments))
    images = phantom((1, model.spec.channels, 16, 20))
    output, reasons = on_kernels(model, images, in_fp32)
    assert len(reasons) == left and all(reason in why for why in reasons.values())
    expected = Eager(model).run(images)
    assert_close(torch.tensor(output - images), torch.tensor(expected - images), 5e-3)
