import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import toolkit
from helpers import max_error, reference
from toolkit import ToolkitError, ToolkitWarning, networks
from toolkit.inference import tiling
from toolkit.models import resolve
from toolkit.simulation.scenes import phantom

RANGE = {"range": (-1024, 3071), "runtime": "torch"}


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiling, "TILE_SIDE", 96)
    monkeypatch.setattr(tiling, "WHOLE_PIXELS", 96 * 96)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.integers(1025, 16384), st.sampled_from([1, 4, 16, 32]), st.integers(0, 400))
def test_tiles_are_aligned_cover_the_image_and_discard_their_margins(length, multiple, reach):
    spec = replace(resolve("ct-dfds").spec, multiple=multiple, tile_overlap=reach)
    plan = tiling.plan(spec, length, 1100, "model")
    side, covered = plan.size[0], 0
    for start, first, last in plan.rows:
        assert start % multiple == 0 and first == covered < last
        assert start == 0 or first - start >= reach + 4
        assert start + side == last == length or start + side - last > reach + 4
        covered = last
    assert covered == length and side <= spec.max_side


@pytest.mark.parametrize("name", ["edcnn", "cae", "fastnet"])
def test_a_convolutional_network_in_tiles_equals_the_whole_image(small_tiles, name):
    torch.manual_seed(0)
    network, images = networks.build(name, {}).eval(), phantom((2, 1, 301, 215))
    whole = toolkit.load(network, **RANGE)._model.module(torch.from_numpy(images)).detach().numpy()
    denoise = toolkit.load(network, **RANGE)
    assert max_error(denoise(images), whole) < 0.01 > denoise.seam
    assert all(shape[2] < 301 for shape, _ in denoise._loaded)


def test_ct_dfds_in_tiles_equals_the_whole_image(small_tiles):
    image = phantom((1, 1, 405, 45))
    denoise = toolkit.load("ct-dfds", runtime="torch")
    assert len(tiling.plan(denoise.spec, 405, 45, "")) > 1
    assert max_error(denoise(image), reference("ct-dfds", image)) < 0.05


class Centres(torch.nn.Module):
    def forward(self, x):
        return x - 0.1 * x.mean((2, 3), keepdim=True)


def test_a_network_that_sees_the_whole_image_is_tiled_last_and_its_seam_is_stated():
    ramp = np.linspace(0, 2000, 2100, dtype=np.float32)[:, None].repeat(16, 1)
    denoise = toolkit.load(Centres(), **RANGE)
    assert np.ptp(denoise(ramp[:2048]) - ramp[:2048]) < 0.01
    with pytest.warns(ToolkitWarning, match="Where they meet they differ by up to"):
        steps = np.abs(np.diff((denoise(ramp) - ramp)[:, 0]))
    assert denoise.seam == pytest.approx(steps.max(), abs=0.01) and denoise.seam > 10


def test_errors_count_slices_and_not_tiles(small_tiles, user_models):
    images = np.zeros((2, 2100, 16), np.float32)
    images[1, -1] = 2048.5
    denoise = toolkit.load(
        f"{user_models}:NanAtOneValue", range=(0, 4096), clamp=(0, 4096), runtime="torch"
    )
    with pytest.raises(ToolkitError, match="for slice 1"):
        denoise(images)
    with pytest.raises(ToolkitError, match="limit is 16384 a side"):
        denoise(np.zeros((16385, 16)))
