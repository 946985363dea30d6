"""Whole networks on the kernels: on the GPU if there is one, or else in Triton's interpreter."""

import copy
import importlib.util

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import nn

from foreign_models import swinir
from helpers import assert_within, contract, max_error, tiny_network
from toolkit import networks
from toolkit.compiler import kernel_coverage
from toolkit.compiler.passes.manager import folded, rewrite
from toolkit.compiler.passes.quantization import halves, layers_of
from toolkit.datasets.samples import in_unit
from toolkit.models import resolve
from toolkit.networks.contract import Contract
from toolkit.networks.swin import SwinBlock
from toolkit.runtimes.torch import Eager, true_fp32
from toolkit.simulation.scenes import phantom, scene
from toolkit.spec import Reduction
from toolkit.validation.limits import DEFAULT_HU, fp32_tolerance

pytest.importorskip("triton")

from toolkit.kernels.triton import autotune

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def launches(monkeypatch):
    """Other tests cover each tile size. The interpreter is quickest with the last."""

    def run(launch):
        seen.append(launch)
        return launch.run(launch.tiles[-1 if DEVICE == "cpu" else 0])

    seen = []
    monkeypatch.setattr(autotune, "run", run)
    torch.manual_seed(0)
    return seen


def on_kernels(model, images, precision="fp16", in_fp32=()):
    """Return the output with every part on its kernel that can be, and why the others are not."""
    network = folded(model).network
    names = layers_of(network).keys() - set(in_fp32) if precision == "fp16" else None
    layers, found = dict.fromkeys(names or (), "fp16"), kernel_coverage.of_parts(network, names)
    parts = tuple(part for part, reason in found.items() if reason is None)
    reduction = Reduction(
        budget=DEFAULT_HU, data_slices=0, layers=layers, held_back={}, fused=parts
    )
    fused = Contract(model.network, replace(model.spec, precision=precision, reduction=reduction))
    module = rewrite(fused, images.shape, for_cpu=False, eager=True, qconfig=halves(layers))
    with torch.no_grad(), true_fp32(DEVICE):
        output = copy.deepcopy(module).to(DEVICE)(torch.from_numpy(images).to(DEVICE))
    return output.cpu().numpy(), {part: reason for part, reason in found.items() if reason}


def assert_same_change(output, model, images, share):
    expected = Eager(model).run(images)
    assert max_error(output, expected) <= share * np.abs(expected - images).max()


@pytest.mark.parametrize(
    ("name", "count", "precision"),
    [
        ("ct-dfds", 25, "fp32"),
        ("ct-dfds", 25, "fp16"),
        ("ct-fast", 14, "fp32"),
        ("general", 26, "fp16"),
    ],
)
def test_the_shipped_models_run_wholly_on_kernels(launches, name, count, precision):
    model = resolve(name).module
    images = in_unit(scene((1, 1, 16, 29), 2), model.spec)
    output, left = on_kernels(model, images, precision)
    assert (left, len(launches)) == ({}, count)
    expected, tolerance = Eager(model).run(images), fp32_tolerance(model.spec)
    if precision == "fp32":
        assert max_error(output, expected) < tolerance / 5
    else:
        assert_within(output, expected, 10 * tolerance)
    # No map between two kernels is copied or converted.
    made = {launch.output.data_ptr() for launch in launches}
    copied = [launch for launch in launches[2:-1] if launch.arguments[0].data_ptr() not in made]
    assert not copied


@pytest.mark.parametrize(
    ("arguments", "in_fp32", "left", "reason"),
    [
        ({"width": 12}, (), 13, "kernel covers"),
        ({"heads": 8}, (), 6, "heads of 8 and 16, not 4"),
        ({"wavelet": "db2", "nt": 0}, (), 0, ""),
        ({"dwt": False, "channels": 3, "nt": 0}, (), 0, ""),
        ({"nc": 0}, ("stages.1.swins.0.fc1",), 1, "not in fp16"),
        ({"nt": 1}, ("stages.0.fuse", "stages.2.convs.0.conv2", "tail"), 3, "not in fp16"),
    ],
)
def test_what_no_kernel_covers_uses_the_ordinary_layer(launches, arguments, in_fp32, left, reason):
    model = contract(tiny_network(**{"width": 32} | arguments))
    images = phantom((1, model.spec.channels, 16, 16))
    output, reasons = on_kernels(model, images, "fp16", in_fp32)
    assert len(reasons) == left and all(reason in why for why in reasons.values())
    assert_same_change(output, model, images, 5e-3)


class Branching(nn.Module):
    """Tracing cannot follow it."""

    def __init__(self):
        super().__init__()
        self.pair = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.LeakyReLU(0.2))
        self.alone = nn.Conv2d(16, 16, 1)

    def forward(self, x):
        y = self.alone(self.pair(x)) if x.shape[1] == self.alone.in_channels else x
        return y.view(len(y), -1).view(y.shape)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.twice = nn.Conv2d(1, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1)
        self.mirrored = nn.Conv2d(16, 16, 3, padding=1, padding_mode="reflect")
        self.branching, self.last = Branching(), nn.Conv2d(32, 1, 1)
        self.unfolded = SwinBlock(32, 4, 8, 0)

    def forward(self, image, gain=0.5):
        x = self.first(image)
        x.relu_()
        y = F.leaky_relu(self.twice(self.twice(x)) + self.branching(x), 0.3)
        both = torch.cat((self.mirrored(y), y), dim=1)
        return image + gain * self.last(self.unfolded(both.movedim(1, 3)).movedim(3, 1))


def test_a_users_network_gets_kernels_around_what_cannot_be_fused(launches):
    model, images = contract(Awkward()), phantom((2, 1, 16, 24))
    output, left = on_kernels(model, images, "fp32")
    assert (set(left), len(launches)) == ({"mirrored", "unfolded"}, 8)
    assert sum(launch.constants.get("BEFORE", 0) for launch in launches) == 1
    assert sum(launch.constants.get("AFTER", 0) for launch in launches) == 1
    assert_same_change(output, model, images, 1e-4)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("dncnn", {"depth": 4, "width": 16}),
        ("redcnn", {"width": 8}),
        ("dwr", {"widths": (8, 16), "heads": 2, "dilation": 2}),
    ],
)
def test_other_networks_get_the_kernels(launches, name, arguments):
    model, images = contract(networks.build(name, arguments)), phantom((1, 1, 22, 24))
    output, _ = on_kernels(model, images, "fp32")
    assert len(launches) >= 6
    assert_same_change(output, model, images, 1e-4)


def test_swinirs_blocks_get_the_kernel(launches):
    if importlib.util.find_spec("spandrel") is None:
        pytest.skip("needs spandrel")
    model, images = contract(swinir(width=32, ratio=4)), phantom((1, 1, 16, 16))
    output, left = on_kernels(model, images, "fp32")
    assert not left and sum("HEAD" in launch.constants for launch in launches) == 2
    assert_same_change(output, model, images, 1e-4)
