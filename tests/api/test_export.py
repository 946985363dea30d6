import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import toolkit
from helpers import max_error, reference, save_checkpoint, tiny_network, write_ct
from toolkit import ToolkitError, VerificationError
from toolkit.models import resolve
from toolkit.simulation.scenes import phantom


@pytest.fixture(scope="module")
def shipped_onnx(tmp_path_factory):
    return toolkit.export_model("ct-dfds", tmp_path_factory.mktemp("onnx") / "ct.onnx").path


@pytest.mark.parametrize("shape", [(1, 1, 512, 512), (1, 1, 509, 511), (3, 1, 96, 130)], ids=str)
def test_plain_onnx_runtime_matches_torch_at_sizes_that_were_not_traced(shipped_onnx, shape):
    image = phantom(shape, seed=99)
    (output,) = onnxruntime.InferenceSession(shipped_onnx).run(None, {"image": image})
    assert max_error(output, reference("ct-dfds", image)) < 0.05


def test_a_fixed_export_of_the_shipped_model_matches_torch(tmp_path):
    exported = toolkit.export_model("ct-dfds", tmp_path / "m.onnx", res=(96, 130), batch=3)
    assert "window order" in exported.spec.rewrites
    image = phantom((3, 1, 96, 130), seed=99)
    expected = reference("ct-dfds", image)
    (output,) = onnxruntime.InferenceSession(exported.path).run(None, {"image": image})
    assert max_error(output, expected) < 0.05
    assert max_error(toolkit.load(exported.path)(image), expected) < 0.05
    assert b"toolkit/" not in exported.path.read_bytes()


def test_the_file_stands_alone_and_holds_no_local_path(shipped_onnx):
    assert [path.name for path in shipped_onnx.parent.iterdir()] == ["ct.onnx"]
    model = onnx.load(shipped_onnx)
    onnx.checker.check_model(model, full_check=True)
    assert model.ir_version == 10
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 20)]
    for value in (*model.graph.input, *model.graph.output):
        sides = [side.dim_param or side.dim_value for side in value.type.tensor_type.shape.dim]
        assert sides == ["batch", 1, "height", "width"]
    content = shipped_onnx.read_bytes()
    for trace in (sys.prefix, str(Path(toolkit.__file__).parent), "stack_trace", '.py"'):
        assert trace.encode() not in content


def test_the_spec_in_the_file_records_the_verification(shipped_onnx):
    spec = resolve(shipped_onnx).spec
    assert spec.weights_sha256 == resolve("ct-dfds").spec.weights_sha256
    assert spec.verification.runtimes == ("openvino", "onnxruntime")
    assert {(1, 1, 509, 511), (3, 1, 96, 130)} < {case.shape for case in spec.verification.cases}
    assert 0 < max(case.max for case in spec.verification.cases) < 0.05


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("WrongWhenExported", r"up to 0\.41 HU"),
        ("AlwaysNan", "NaN"),
        ("Shrinks", "same shape"),
        ("NotExportable", "cannot be exported"),
    ],
)
def test_a_failed_export_leaves_nothing(tmp_path, user_models, name, message):
    with pytest.raises(ToolkitError, match=message):
        toolkit.export_model(f"{user_models}:{name}", tmp_path / "new/m.onnx", range=(-1024, 3072))
    assert not list(tmp_path.iterdir())


def test_verify_passes_the_right_model_and_fails_another(tmp_path, tiny, tiny_fixed):
    assert toolkit.verify(tiny_fixed, tiny).against == "pytorch"
    network = tiny_network()
    network.tail.bias.data[0] += 1e-3
    with pytest.raises(VerificationError, match="errors up to"):
        toolkit.verify(tiny_fixed, save_checkpoint(tmp_path / "other.safetensors", network))


def test_verify_adds_the_users_slices_and_refuses_those_of_another_size(tmp_path, tiny, tiny_fixed):
    fits = write_ct(tmp_path / "a.dcm", phantom((1, 1, 40, 56))[0, 0].astype(np.int16))
    assert toolkit.verify(tiny_fixed, tiny, data=fits).cases[-1].case == "data 1"
    np.savez(tmp_path / "p.npz", low=np.zeros((2, 32, 32)), full=np.zeros((2, 32, 32)))
    with pytest.raises(ToolkitError, match="built for 40x56, but the image is 32x32"):
        toolkit.verify(tiny_fixed, tiny, data=tmp_path / "p.npz")


def test_a_changed_truncated_or_foreign_onnx_file_is_refused(tmp_path, tiny_onnx):
    path = tmp_path / "m.onnx"
    model = onnx.load(tiny_onnx)
    weight = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weight.raw_data = bytes([weight.raw_data[0] ^ 1]) + weight.raw_data[1:]
    changed = model.SerializeToString()
    del model.metadata_props[:]
    for content, message in [
        (changed, "changed or damaged"),
        (tiny_onnx.read_bytes()[:5000], "corrupt"),
        (model.SerializeToString(), "no toolkit Spec"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ToolkitError, match=message):
            toolkit.load(path)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("m.trt", {}, "End its name"),
        ("m.onnx", {"res": 100_000}, "sides from 16 to 2048"),
        ("m.onnx", {"res": 0}, "sides from 16"),
        ("m.onnx", {"batch": 0}, "out of range"),
        ("m.onnx", {"res": 512, "batch": 10_000}, "1 to 64"),
        ("m.onnx", {"device": "cpu"}, "Add --res"),
        ("m.onnx", {"precision": "fp8"}, "no precision"),
    ],
)
def test_wrong_options_are_refused_before_any_work(tmp_path, tiny, name, options, message):
    with pytest.raises(ToolkitError, match=message):
        toolkit.export_model(tiny, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())
