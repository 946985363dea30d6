"""Winograd's form and the packed last layer, on any convolution and in any network."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import toolkit
from foreign_models import stirred
from helpers import assert_within, max_error
from toolkit.compiler.passes.cpu.direct import TiledConv
from toolkit.compiler.passes.cpu.packed import Packed
from toolkit.compiler.passes.cpu.pixel_rows import as_index, gather, raster, table_of
from toolkit.compiler.passes.cpu.winograd import WinogradConv
from toolkit.compiler.passes.manager import rewrite
from toolkit.compiler.passes.quantization import Arithmetic
from toolkit.models import resolve
from toolkit.runtimes.torch import Eager
from toolkit.simulation.scenes import phantom

RANGE = {"range": (-1024, 3071)}


class UNet(nn.Module):
    """Chains with skips before and after an activation, between operators that end them."""

    def __init__(self, gain=0.05):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.tail = nn.Conv2d(1, 64, 3, padding="same"), nn.Conv2d(128, 1, 3, padding=1)
        self.body = nn.Sequential(
            *(
                nn.Conv2d(64, 64, 5, padding=2),
                nn.PReLU(),
                nn.Conv2d(64, 64, 3, padding=2, dilation=2),
            ),
            nn.BatchNorm2d(64),
        )
        self.last = nn.Conv2d(64, 64, 3, padding=1, bias=False)
        self.down, self.up = nn.Conv2d(64, 64, 2, 2), nn.Upsample(scale_factor=2)
        self.gain = gain
        stirred(self, 0.005)

    def forward(self, image):
        first = self.head(image).relu()
        x = nn.functional.leaky_relu(self.body(first) + first, 0.3)
        x = x + torch.tanh(self.last(x))
        return image + self.gain * self.tail(torch.cat([x, self.up(self.down(x))], 1))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    side=st.sampled_from([3, 5]),
    padding=st.integers(0, 4),
    dilation=st.integers(1, 3),
    outputs=st.sampled_from([1, 3, 8]),
    size=st.tuples(st.integers(13, 30), st.integers(13, 30)),
)
def test_every_form_of_a_convolution_equals_pytorchs(side, padding, dilation, outputs, size):
    torch.manual_seed(0)
    conv = nn.Conv2d(16, outputs, side, 1, padding, dilation).requires_grad_(False)
    x, source = torch.randn(2, 16, *size), [raster((2, *size))]
    table, close = table_of(x.permute(0, 2, 3, 1).flatten(0, 2)), {"atol": 1e-4, "rtol": 0}
    for form in (TiledConv(conv, source), *(WinogradConv(conv, source, tile=n) for n in (2, 4))):
        found = gather(table_of(form(table)), as_index(form.layout)).permute(0, 3, 1, 2)
        torch.testing.assert_close(found, conv(x), **close)
    if dilation == 1:
        torch.testing.assert_close(Packed(conv, Arithmetic(), conv.padding)(x), conv(x), **close)


@pytest.mark.parametrize("runtime", ["openvino", "onnxruntime"])
def test_a_users_network_gets_both(runtime):
    network, image = UNet(), phantom((1, 1, 121, 150), seed=3)
    denoise = toolkit.load(network, runtime=runtime, **RANGE)
    rewrites = set(denoise.prepare(121, 150).rewrites)
    assert {"folded BatchNorm", "Winograd convolutions", "packed last layer"} <= rewrites
    assert max_error(denoise(image), Eager(resolve(network, RANGE).module).run(image)) < 0.05


def test_it_also_takes_a_reduced_precision():
    network, image = UNet(), phantom((1, 1, 96, 96), seed=3)
    network.body = nn.Sequential(nn.ConvTranspose2d(64, 64, 1), network.body[3])
    network.last = nn.Identity()
    denoise = toolkit.load(network, precision="int8", max_error=3, **RANGE)
    assert_within(denoise(image), Eager(resolve(network, RANGE).module).run(image), 3)
    assert "int8" in denoise.spec.reduction.layers.values()


def test_winograds_form_is_left_out_where_its_rounding_would_show():
    model = resolve(UNet(gain=20), RANGE).module
    assert (
        "Winograd convolutions" not in rewrite(model, (1, 1, 128, 128), for_cpu=True).spec.rewrites
    )


def test_a_network_that_tracing_misreads_keeps_its_meaning():
    class Misread(UNet):
        def forward(self, image):
            return super().forward(image) + (0.01 if isinstance(image, torch.Tensor) else 0)

    model, image = resolve(Misread(), RANGE).module, phantom((1, 1, 128, 128))
    fast = rewrite(model, image.shape, for_cpu=True)
    assert max_error(Eager(fast).run(image), Eager(model).run(image)) < 0.05
