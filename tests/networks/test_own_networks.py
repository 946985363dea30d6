"""Networks that we did not design, from the command line and from memory."""

import importlib.util

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from msgspec.structs import replace
from torch import nn

import foreign_models as foreign
import toolkit
import user_models as own
from helpers import cli, max_error
from toolkit import ToolkitError, VerificationError
from toolkit.models import resolve
from toolkit.simulation.scenes import phantom
from toolkit.validation.inputs import Slices, verification_cases

RANGE = {"range": (-1024, 3072)}


def directly(network, hu):
    with torch.no_grad():
        return network(torch.tensor((hu + 1024) / 4096)).numpy() * 4096 - 1024


@pytest.mark.parametrize(
    ("make", "options", "rewrites", "size"),
    [
        (foreign.WaveletNet, {}, ["wavelets"], (33, 35)),
        (foreign.swinir, {"multiple": 8}, ["Swin"], (72, 128)),
        (foreign.monai_unet, {}, ["InstanceNorm"], (32, 128)),
        (foreign.PatchTransformer, {}, ["unfold", "LayerNorm", "Multihead"], (48, 80)),
    ],
    ids=["pytorch-wavelets", "spandrel", "monai", "transformer"],
)
def test_it_exports_for_any_size_and_builds_an_engine(tmp_path, make, options, rewrites, size):
    network = make()
    exported = toolkit.export_model(network, tmp_path / "m.onnx", **RANGE, **options)
    assert all(word in ", ".join(exported.spec.rewrites) for word in rewrites)
    assert "Col2Im" not in {node.op_type for node in onnx.load(exported.path).graph.node}
    hu = phantom((3, 1, *size), seed=9).clip(-1024, 3071)
    (output,) = onnxruntime.InferenceSession(exported.path).run(None, {"image": hu})
    assert max_error(output, directly(network, hu)) < 0.05
    if importlib.util.find_spec("tensorrt_rtx"):
        assert toolkit.export_model(exported.path, tmp_path / "m.engine", res=64).path.exists()


def test_swinir_gets_our_fast_form_at_a_fixed_size_with_an_odd_window():
    network, hu = foreign.swinir(window=7), phantom((1, 1, 100, 130)).clip(-1024, 3071)
    denoise = toolkit.load(network, **RANGE)
    assert "window order" in denoise.prepare(100, 130).rewrites
    assert max_error(denoise(hu), directly(network, hu)) < 0.05


def test_the_multiple_and_the_smallest_side_are_found_by_trying():
    spec = resolve(foreign.monai_unet(), RANGE).spec
    assert (spec.multiple, spec.min_side) == (16, 32)
    assert resolve(own.Conv(), RANGE).spec.multiple == 1


def test_where_pytorch_itself_rounds_wildly_the_reference_is_float64(tmp_path):
    network = foreign.raw_monai_unet((4, 8, 8), (2, 2))
    passed = toolkit.export_model(network, tmp_path / "m.onnx", res=64, **RANGE).spec.verification
    air = next(case for case in passed.cases if case.case == "empty air")
    assert air.fp32_error > 1 > air.max
    with pytest.raises(VerificationError, match=r"(?s)unstable on phantom 1.*--clamp"):
        toolkit.export_model(own.Explodes(), tmp_path / "wild.onnx", res=32, **RANGE)
    with pytest.raises(VerificationError):
        toolkit.export_model(own.Random(), tmp_path / "random.onnx", res=32, **RANGE)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (own.Nested(), r"in body\.1 \(NotExportable\), user_models\.py line \d+: `return x if"),
        (own.Nested("Sorts"), r"in body\.1 \(Sorts\), user_models\.py line \d+: .*eigvalsh"),
        (own.OtherWhenLarge(), "right only up to a height of 700"),
        (own.OtherAtBatchSeven(), r"branch 1 \(7x1x"),
        (own.PlainNumbers(), "plain number of the width"),
    ],
)
def test_what_cannot_be_right_at_every_size_is_named_and_not_written(tmp_path, network, message):
    with pytest.raises(ToolkitError, match=message):
        toolkit.export_model(network, tmp_path / "m.onnx", **RANGE)
    assert not list(tmp_path.iterdir())


def test_a_branch_that_changes_nothing_is_verified_and_kept(tmp_path):
    spec = toolkit.export_model(own.PadsOnlyIfNeeded(), tmp_path / "m.onnx", **RANGE).spec
    assert spec.branches == ((1, 1, 100, 100),)
    assert spec.verification.cases[-1].shape == (1, 1, 100, 100)
    narrowed = verification_cases(replace(spec, size=(32, 48), batch=2), Slices(), reduced=False)
    assert {case.shape for case in narrowed.values()} == {(2, 1, 32, 48)}


def test_the_command_takes_arguments_channels_a_multiple_and_predicted_noise(tmp_path, user_models):
    arguments = ["gain=0.25", "side = (2, 3)", "channels=3", "halves=true"]
    options = [word for argument in arguments for word in ("--arg", argument)]
    options += ["--channels", 3, "--multiple", 8, "--predicts-noise", "--res", "21x30"]
    options += ["--range", 0, 400, "--clamp", -1024, 3071]
    done = cli("export", f"{user_models}:Noise", *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    denoise, hu = toolkit.load(tmp_path / "Noise.onnx"), phantom((1, 3, 21, 30)).clip(-1024, 3071)
    assert max_error(denoise(hu), hu - 0.25 * np.roll(hu, 2, 1)) < 0.01
    assert (denoise.spec.multiple, denoise.spec.arguments["side"]) == (8, [2, 3])
    assert cli("export", f"{user_models}:Noise", "--arg", "gain").returncode == 2


def test_a_module_in_memory_is_copied_unwrapped_and_left_as_it_was():
    torch.manual_seed(0)
    with pytest.warns(FutureWarning):
        conv = nn.utils.weight_norm(nn.Conv2d(1, 1, 3, padding=1))
    network = nn.Sequential(conv, nn.Dropout()).double()
    hu = phantom((1, 1, 20, 30)).clip(-1024, 3071)
    denoise = toolkit.load(nn.DataParallel(network), **RANGE)
    assert network.training and conv.bias.dtype == torch.float64
    expected = directly(network.eval(), hu.astype(float))
    conv.bias.data += 1
    assert max_error(denoise(hu), expected) < 0.01


def test_our_trial_runs_leave_no_state_in_the_network():
    network, hu = own.Remembers(), phantom((1, 1, 20, 30)).clip(-1024, 3071)
    assert max_error(toolkit.load(network, **RANGE)(hu), directly(network, hu)) < 0.01


def test_a_checkpoint_of_a_lightning_module_or_a_partly_compiled_one_loads(tmp_path):
    network = nn.Sequential(own.Conv())
    for rename in (lambda key: f"net.{key}", lambda key: key.replace("0.", "0._orig_mod.")):
        state = {rename(key): tensor + 1 for key, tensor in network.state_dict().items()}
        torch.save({"state_dict": state}, tmp_path / "w.ckpt")
        loaded = resolve(network, {"weights": tmp_path / "w.ckpt", **RANGE}).module.network
        assert loaded[0].conv.bias == network[0].conv.bias + 1


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (own.Conv(), {}, "Add --range"),
        (own.Conv(), {"arguments": {"a": 1}, **RANGE}, "already built.\nDrop --arg"),
        (own.Conv(), {"multiple": 0, **RANGE}, "--multiple 0 is out of range"),
        (own.Conv(), {"clamp": (3, 2), **RANGE}, "--clamp LO HI with LO < HI"),
        (own.Conv().state_dict(), RANGE, "OrderedDict is not a model"),
        ("ct-dfds", {"predicts_noise": True}, "Drop --predicts-noise"),
        ("dncnn", {"predicts_noise": True}, "subtracts its noise itself"),
        ("dncnn", {"layout": "kair"}, "Add --weights"),
        ("dwr", {"arguments": {"attention": "no"}}, "true or false"),
    ],
)
def test_options_that_cannot_apply_are_refused(model, options, message):
    with pytest.raises(ToolkitError, match=message):
        toolkit.load(model, **options)


def test_a_misspelt_keyword_is_not_ignored():
    with pytest.raises(TypeError, match="precison"):
        toolkit.load("ct-dfds", precison="auto")
