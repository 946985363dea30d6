"""The C++ host. All but the consumer run under AddressSanitizer and UBSan."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pydicom
import pytest

import toolkit
from helpers import assert_within, max_error, reference, write_ct
from toolkit import ToolkitError
from toolkit.api.doctor import check_runtime
from toolkit.models import resolve
from toolkit.simulation.scenes import phantom

ROOT = Path(__file__).parents[2]
BAD_MODEL, BAD_RESULT, UNAVAILABLE = 2, 5, 6


def run(*command, expect=0, stdin=b""):
    leaks = {"LSAN_OPTIONS": f"suppressions='{ROOT}/export/tests/leaks.txt':print_suppressions=0"}
    done = subprocess.run(
        list(map(str, command)), input=stdin, env=os.environ | leaks, capture_output=True
    )
    assert done.returncode == expect and b"Sanitizer" not in done.stderr, done.stderr.decode()
    return done.stderr if expect else done.stdout


def built(name):
    folder = ROOT / "build" / name
    if not (folder / "CMakeCache.txt").exists():
        pytest.skip("run `make host host-checked` first")
    run("cmake", "--build", folder, "-j", os.cpu_count())
    return folder


@pytest.fixture(scope="module")
def checked():
    return built("checked")


@pytest.fixture(scope="module")
def case(checked):
    return lambda *arguments: run(checked / "toolkit-test", *arguments).decode()


@pytest.fixture
def host(checked, tmp_path):
    """Runs toolkit-run, and gives its result or its complaint."""

    def call(model, pixels, *flags, expect=0):
        source, target = tmp_path / "in.npy", tmp_path / "out.npy"
        source.write_bytes(pixels) if isinstance(pixels, bytes) else np.save(source, pixels)
        target.unlink(missing_ok=True)
        said = run(checked / "toolkit-run", model, source, target, *flags, expect=expect).decode()
        assert target.exists() != bool(expect) and not list(tmp_path.glob(".toolkit-partial-*"))
        return said if expect or flags else np.load(target)

    return call


@pytest.fixture(scope="module")
def export_own(user_models, tmp_path_factory):
    def export(name, range):
        path = tmp_path_factory.mktemp("own") / f"{name}.onnx"
        return toolkit.export_model(f"{user_models}:{name}", path, range=range, clamp=range).path

    return export


@pytest.fixture(scope="module")
def built_engine(tiny_fixed, tmp_path_factory):
    pytest.importorskip("tensorrt_rtx")
    return toolkit.export_model(tiny_fixed, tmp_path_factory.mktemp("plan") / "m.engine").path


@pytest.fixture
def engine(built_engine, tmp_path):
    shutil.copy(f"{built_engine}.json", tmp_path)
    return Path(shutil.copy(built_engine, tmp_path))


def edit_sidecar(engine, change):
    sidecar = Path(f"{engine}.json")
    spec = json.loads(sidecar.read_text())
    change(spec)
    sidecar.write_text(json.dumps(spec))


def python_says(model):
    with pytest.raises(ToolkitError) as raised:
        toolkit.load(model)
    return str(raised.value)


def test_a_program_built_against_the_install_equals_python_on_ct(tmp_path):
    run("cmake", "--install", built("host"), "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "moved")
    run("cmake", "-S", ROOT / "export/consumer", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path)
    assert b"onnxruntime" in run(prefix / "bin/toolkit-run", "--help")
    (library,) = prefix.glob("lib*/libtoolkit.so")
    symbols = run("nm", "-D", "--defined-only", "-j", library).split()
    assert symbols and all(symbol.startswith(b"toolkit_") for symbol in symbols)

    model = toolkit.export_model("ct-dfds", tmp_path / "ct.onnx").path
    whole = toolkit.read(pydicom.examples.get_path("ct")).pixels
    if data := os.environ.get("TOOLKIT_DATA"):
        whole = np.load(Path(data, "data/ct_pairs/L143.npz"))["low"][None, :1].astype(np.float32)
    for hu in whole, whole[..., 5:122, 3:100]:
        raw = run(tmp_path / "app", model, *hu.shape[2:], stdin=hu.tobytes())
        clean = np.frombuffer(raw, np.float32).reshape(hu.shape)
        assert max_error(clean, reference("ct-dfds", hu)) <= 0.05 < max_error(clean, hu)


@pytest.mark.parametrize("slices", [1, 5, 11])
def test_any_number_of_slices_goes_through_a_dynamic_or_fixed_batch(
    host, tiny, tiny_onnx, tiny_fixed, slices
):
    hu = phantom((slices, 1, 40, 56))
    for model in tiny_onnx, tiny_fixed:
        assert max_error(host(model, hu[:, 0]), reference(tiny, hu)[:, 0]) <= 0.05


def test_a_file_for_the_cpu_gives_each_core_its_own_slices(host):
    model = ROOT / "tests/format_1/cpu.onnx"
    hu = phantom((5, *resolve(model).spec.usual_shape[1:]))
    assert max_error(host(model, hu), toolkit.load(model)(hu)) <= 0.05
    hu[4, 0, 0, 0] = np.inf
    assert re.search("from slice 4: Slice 0|Slice 4", host(model, hu, expect=1))


def test_arrays_as_numpy_saves_them_give_one_result(host, tiny_onnx):
    hu = phantom((3, 1, 24, 31))[:, 0].round().clip(0)
    clean = host(tiny_onnx, hu)
    for array in np.asfortranarray(hu), *(hu.astype(kind) for kind in ("f8", "i2", "u2")):
        assert np.array_equal(host(tiny_onnx, array), clean)
    assert np.array_equal(host(tiny_onnx, hu[0]), clean[0])
    assert np.array_equal(host(tiny_onnx, hu[:, None]), clean[:, None])


def test_the_program_names_what_is_wrong_with_its_input(host, checked, tiny_onnx, tmp_path):
    good = np.zeros((3, 16, 16), np.float32)
    assert "type <c8" in host(tiny_onnx, good.astype("c8"), expect=1)
    assert "shape (16,)" in host(tiny_onnx, good[0, 0], expect=1)
    assert "no pixels" in host(tiny_onnx, good[:0], expect=1)
    assert "not an .npy" in host(tiny_onnx, b"pixels", expect=1)
    assert "Usage" in host(tiny_onnx, good, "--fast", expect=2)
    assert "as long as" in host(tiny_onnx, (tmp_path / "in.npy").read_bytes()[:-1], expect=1)
    good[2, 0, 0] = np.nan
    assert "Slice 2 of the input holds NaN" in host(tiny_onnx, good, expect=1)
    source = tmp_path / "in.npy"
    assert b"already exists" in run(checked / "toolkit-run", tiny_onnx, source, source, expect=1)
    assert np.isnan(np.load(source)).any()


def test_bench_prints_times(host, tiny_onnx):
    assert re.search(r"median [\d.]+ ms", host(tiny_onnx, np.zeros((16, 16), "f4"), "--bench"))


@pytest.mark.parametrize("name", ["nulls", "bad_arguments", "threads", "from_c"])
def test_the_abi(case, tiny_onnx, name):
    assert case(name, tiny_onnx) == ""


def test_a_wrong_size_is_refused(case, tiny_onnx, tiny_fixed):
    assert case("sizes", tiny_onnx, tiny_fixed) == ""


def test_nan_is_an_error_that_leaves_the_output_alone(case, export_own):
    assert case("not_finite", export_own("NanAtOneValue", (0, 4096))) == ""


def test_the_spec_is_the_one_that_python_reads(case, tiny_fixed):
    fields, text = case("spec", tiny_fixed).split("\n", 1)
    assert fields == "waveletdfds HU fp32 -1024 3071 1 40 56 16 2048 4"
    assert text == resolve(tiny_fixed).spec.to_json()


def test_a_model_without_a_unit_refuses_another_scale(host, export_own):
    model, grey = export_own("Brighter", (0, 1)), np.full((16, 16), 0.5, np.float32)
    assert max_error(host(model, grey), grey + 0.01) < 1e-6
    assert "from 0 to 1, but slice 0 goes from 128" in host(model, 256 * grey, expect=1)


@pytest.mark.parametrize(
    ("kind", "bits", "slope", "intercept", "padding"),
    [("u2", 12, 1, -1024, (1000, 1010)), ("i2", 11, 0.5, 0, (-20, -20)), ("i2", 16, -2, 7, (5, 9))],
)
def test_stored_pixels_equal_those_of_the_dicom_writer(
    checked, tiny_onnx, tmp_path, kind, bits, slope, intercept, padding
):
    lowest = -(2 ** (bits - 1)) if kind == "i2" else 0
    rng = np.random.default_rng(0)
    stored = (padding[0] + rng.integers(-30, 30, (32, 32))).astype(kind)
    stored[:4], stored[-4:] = lowest, lowest + 2**bits - 1
    header = {"BitsStored": bits, "RescaleSlope": slope, "RescaleIntercept": intercept}
    header |= {"PixelPaddingValue": padding[0], "PixelPaddingRangeLimit": padding[1]}
    source = write_ct(tmp_path / "in.dcm", stored, **header)
    toolkit.denoise(source, tmp_path / "out.dcm", model=tiny_onnx, runtime="onnxruntime")
    expected = pydicom.dcmread(tmp_path / "out.dcm").pixel_array.astype(int)
    encoding = slope, intercept, int(kind == "i2"), bits, *padding
    raw = run(checked / "toolkit-test", "stored", tiny_onnx, 32, *encoding, stdin=stored.tobytes())
    found = np.frombuffer(raw, kind).reshape(32, 32)
    # Two releases of the runtime may round a tie differently.
    assert (found != expected).sum() <= 2 and (found != stored).mean() > 0.3
    assert np.array_equal(*((padding[0] <= a) & (a <= padding[1]) for a in (found, stored)))


def test_a_truncated_or_altered_model_is_refused(case, tiny_onnx, tmp_path):
    content, path = tiny_onnx.read_bytes(), tmp_path / "m.onnx"
    for length in 0, 1, 40, len(content) // 2, len(content) - 1:
        path.write_bytes(content[:length])
        assert case("open", path).startswith(f"{BAD_MODEL} {path} is corrupt")
    model = onnx.load(tiny_onnx)
    weights = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weights.raw_data = bytes(4) + weights.raw_data[4:]
    onnx.save(model, path)
    assert case("open", path) == f"{BAD_MODEL} {python_says(path)}"
    del model.metadata_props[:]
    onnx.save(model, path)
    assert case("open", path) == f"{BAD_MODEL} {python_says(path)}"
    assert "No such file" in case("open", tmp_path / "missing.onnx")
    assert "not an .onnx or .engine" in case("open", tmp_path / "m.safetensors")


def test_files_of_released_formats_open(case, host):
    stored = ROOT / "tests"
    for name in "format_1/dynamic.onnx", "format_1/cpu.onnx":
        assert case("open", stored / name) == "0 "
    refusal = case("open", stored / "format_2/fp16.onnx")
    assert refusal.startswith(f"{UNAVAILABLE} fp16.onnx has fp16 layers")


def test_int8_runs_within_its_budget_and_is_probed(case, host, tiny, tmp_path):
    path = tmp_path / "m.onnx"
    toolkit.export_model(tiny, path, res=32, precision="int8", max_error=4)
    hu = phantom((1, 1, 32, 32))
    assert_within(host(path, hu), reference(tiny, hu), 4)
    model = onnx.load(path)
    spec = json.loads(model.metadata_props[0].value)
    spec["reduction"]["budget"]["rms"] = 1e-6
    model.metadata_props[0].value = json.dumps(spec)
    onnx.save(model, path)
    assert case("open", path).startswith(f"{BAD_RESULT} m.onnx failed verification on its stored")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda spec: spec.update(version=99), "format version 99"),
        (lambda spec: spec.update(engine=None), "describes no engine"),
        (lambda spec: spec.update(batch=-4), "is damaged"),
        (lambda spec: spec.update(range="all"), "is damaged"),
        (lambda spec: spec.clear(), "is damaged"),
        (lambda spec: spec["engine"]["probe"].update(tile="AAAA"), "probe is incomplete"),
        (lambda spec: spec["engine"]["probe"].update(shape=[4096, 1, 2048, 2048]), "too large"),
    ],
)
def test_a_wrong_sidecar_is_refused(case, engine, change, words):
    edit_sidecar(engine, change)
    said = case("open", engine)
    assert said.startswith(f"{BAD_MODEL} ") and words in said


def test_an_altered_engine_is_refused_in_pythons_words(case, engine):
    engine.write_bytes(engine.read_bytes()[:-1])
    assert case("open", engine) == f"{BAD_MODEL} {python_says(engine)}"
    Path(f"{engine}.json").unlink()
    assert "m.engine.json: No such file" in case("open", engine)


def test_a_stale_engine_is_refused_with_both_sides_facts(case, engine):
    built = {"library": "tensorrt", "version": "11.4.0.106", "gpu": "A10", "capability": "8.6"}
    edit_sidecar(engine, lambda spec: spec["engine"].update(built))
    here = [*built.values(), "full"]
    assert case("engine_on", engine, *here) == ""
    for place, other, words in [
        (0, "tensorrt_rtx", "built with tensorrt 11.4.0.106, but tensorrt_rtx 11.4.0.106 is"),
        (1, "10.16.1.11", "built with tensorrt 11.4.0.106, but tensorrt 10.16.1.11 is"),
        (3, "9.0", "compute capability 8.6 (A10), but this GPU has 9.0"),
        (4, "lean", "--batch 4 --lean"),
    ]:
        said = case("engine_on", engine, *here[:place], other, *here[place + 1 :])
        assert words in said and "toolkit export MODEL -o m.engine --res 40x56 --batch 4" in said
    edit_sidecar(engine, lambda spec: spec.update(lean=True))
    assert case("engine_on", engine, *here[:4], "lean") == ""


def test_an_engines_probe_passes_only_its_own_model(case, engine, tiny_fixed):
    assert case("probe_on", engine, tiny_fixed) == ""
    edit_sidecar(engine, lambda spec: spec["engine"]["probe"].update(tile="A" * 10899 + "="))
    assert case("probe_on", engine, tiny_fixed).startswith(f"{BAD_RESULT} m.engine failed")


@pytest.mark.skipif(check_runtime("torch", "cuda").ok, reason="needs a machine without a GPU")
def test_an_engine_without_a_gpu_is_refused_and_never_run_elsewhere(case, checked, engine):
    has_tensorrt = b"tensorrt" in run(checked / "toolkit-run", "--help")
    words = "no usable NVIDIA driver" if has_tensorrt else "needs TensorRT"
    said = case("open", engine)
    assert said.startswith(f"{UNAVAILABLE} ") and words in said
