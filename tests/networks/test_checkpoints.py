"""Checkpoints as training scripts save them, with more than the network's weights."""

import argparse
import collections
import functools
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import toolkit
from toolkit import ToolkitError, ToolkitWarning

pytestmark = pytest.mark.filterwarnings("error::toolkit.ToolkitWarning")


class Settings(dict):
    pass


class AttributeDict(dict):
    pass


class Perceptual(nn.Module):
    def __init__(self):
        super().__init__()
        self.features, self.distance = nn.Conv2d(1, 2, 3), nn.functional.l1_loss


class Payload:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def network(gain):
    made = nn.Sequential(nn.Conv2d(1, 1, 1, bias=False))
    nn.init.constant_(made[0].weight, gain)
    return made


def weights(gain, prefix=""):
    return network(gain).state_dict(prefix=prefix)


@pytest.fixture(params=["zip", "before 1.6"])
def gain(tmp_path, request):
    """Saves a checkpoint, loads it, and measures which weight is in use."""

    def loaded(content, **options):
        path = tmp_path / "net.pth"
        torch.save(content, path, _use_new_zipfile_serialization=request.param == "zip")
        denoise = toolkit.load(network(0), weights=path, range=(0, 1), runtime="torch", **options)
        return float(denoise(np.ones((16, 16))).mean())

    return loaded


@pytest.mark.parametrize(
    "extra",
    [
        Path("runs/first"),
        np.arange(3.0),
        [np.float32(30), np.array(["a"]), np.random.default_rng(0).bit_generator.state],
        nn.MSELoss(),
        Perceptual(),
        argparse.Namespace(folder=Path(), device=torch.device("cpu"), sizes=range(3)),
        collections.defaultdict(list, loss=[1.0]),
        AttributeDict(rate=1, decay=2),
        Settings(rate=1, decay=2),
        functools.partial(nn.ReLU, inplace=True),
    ],
    ids=lambda extra: type(extra).__name__,
)
def test_other_objects_do_not_stop_the_weights_loading(gain, extra):
    assert gain({"state_dict": weights(0.75), "notes": extra}) == 0.75


def test_no_code_runs(gain, tmp_path):
    mark = tmp_path / "ran"
    calls = (os.mkdir, (str(mark),)), (subprocess.Popen, (["touch", str(mark)],))
    for call in (*calls, (exec, (f"open({str(mark)!r}, 'w')",))):
        with pytest.raises(ToolkitError, match="more than tensors"):
            gain({"state_dict": weights(0.75), "notes": Payload(*call)})
    assert gain({"model": weights(0.75), "notes": Payload(np.savetxt, (str(mark), [1]))}) == 0.75
    assert not mark.exists()


@pytest.mark.parametrize(
    "tensors",
    [
        weights(0.75, "model.")
        | {"features.0.weight": torch.ones(4, 1, 3, 3), "features.1": torch.ones(1)},
        weights(0.75) | {"criterion.vgg.bias": torch.ones(4)},
        AveragedModel(network(0.75)).state_dict(),
    ],
)
def test_the_network_is_found_beside_a_loss_or_inside_a_wrapper(gain, tensors):
    assert gain({"state_dict": tensors}) == 0.75


def test_a_block_of_a_larger_network_is_not_taken_for_it(gain):
    with pytest.raises(ToolkitError, match="does not fit"):
        gain(weights(0.75, "body.") | {"tail.weight": torch.ones(1)})


@pytest.mark.parametrize(
    ("content", "raw"),
    [
        ({"model": weights(0.5), "ema": weights(0.75)}, "model"),
        ({"params": weights(0.5), "params_ema": weights(0.75)}, "params"),
        ({"model": weights(0.5), "swa": AveragedModel(network(0.75))}, "model"),
        ({"model": weights(0.5), "ema": {"module": weights(0.75), "updates": 3}}, "model"),
        ({"state_dict": weights(0.5, "net.") | weights(0.75, "net_ema.module.")}, "net"),
        (
            weights(0.5, "online_model.") | weights(0.75, "ema_model.") | {"step": torch.ones(1)},
            "online_model",
        ),
    ],
)
def test_averaged_weights_are_used_and_named(gain, content, raw):
    with pytest.warns(ToolkitWarning, match=f"averaged .* --weights-key '{raw}'"):
        assert gain(content) == 0.75
    assert gain(content, weights_key=raw) == 0.5


def test_a_choice_that_is_open_or_misspelt_is_asked_for(gain):
    with pytest.raises(ToolkitError, match=r"--weights-key: 'net_a', 'net_b'"):
        gain(weights(0.5, "net_a.") | weights(0.75, "net_b."))
    with pytest.raises(ToolkitError, match="no weights under 'emma'"):
        gain({"model": weights(0.5), "ema": weights(0.75)}, weights_key="emma")
    with pytest.warns(ToolkitWarning, match="may be their average"):
        assert gain({"model": weights(0.5), "ema": {"shadow_params": [torch.ones(1)]}}) == 0.5
