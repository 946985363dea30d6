"""Choosing a precision within a budget."""

import numpy as np
import onnxruntime
import pydicom
import pytest

import toolkit
from helpers import assert_within, cli, max_error, needs, python, write_ct
from toolkit import ToolkitError, ToolkitWarning, UnavailableError, VerificationError
from toolkit.compiler import runners
from toolkit.compiler.precision import autotuning, calibration, search
from toolkit.datasets.samples import in_unit
from toolkit.models import resolve
from toolkit.runtimes import openvino
from toolkit.runtimes.torch import Eager
from toolkit.simulation.scenes import scene
from toolkit.validation import inputs

UNSEEN = scene((6, 1, 40, 56), 77)
RANGE = (-1024, 3071)
no_fp16 = pytest.mark.skipif("fp16" in openvino.precisions("cpu"), reason="this CPU has fp16")


@pytest.fixture(autouse=True)
def short_races(monkeypatch):
    monkeypatch.setattr(runners, "TIMING_SECONDS", 0)


@pytest.fixture
def export(user_models, tmp_path):
    def export(name, **options):
        options = {"res": (40, 56), "range": RANGE} | options
        return toolkit.export_model(f"{user_models}:{name}", tmp_path / "m.onnx", **options)

    return export


@pytest.fixture
def original(user_models):
    def run(name, images=UNSEEN, range=RANGE):
        return Eager(resolve(f"{user_models}:{name}", {"range": range}).module).run(images)

    return run


def plain_onnxruntime(path, images=UNSEEN):
    session = onnxruntime.InferenceSession(path)
    return np.concatenate([session.run(None, {"image": image[None]})[0] for image in images])


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8"])
def test_an_export_keeps_the_budget_on_unseen_images(export, original, precision, recwarn):
    done = export("Small", precision=precision)
    spec = resolve(done.path).spec
    assert (spec.version, spec.precision, spec.precisions) == (2, precision, {precision})
    budget = spec.reduction.budget
    assert (budget.rms, budget.max, budget.bias, spec.verification.tolerance) == (1, 10, 0.25, 10)
    assert ("simulation" in spec.verification.runtimes) == (precision != "int8")
    output = toolkit.load(done.path)(UNSEEN)
    assert_within(output, original("Small"), 1)
    warned = any(warning.category is ToolkitWarning for warning in recwarn)
    assert warned == (precision not in openvino.precisions("cpu"))
    if precision == "bf16":
        with pytest.raises(UnavailableError, match="onnxruntime cannot load"):
            toolkit.load(done.path, runtime="onnxruntime")
    else:
        assert_within(plain_onnxruntime(done.path), original("Small"), 1)


def test_a_tighter_budget_holds_more_layers_back_and_says_why(export, original):
    counts = []
    for max_error_hu in (1, 0.02):
        done = export("Small", precision="int8", max_error=max_error_hu)
        reduction = done.spec.reduction
        assert reduction.budget.max == pytest.approx(10 * max_error_hu)
        assert reduction.budget.bias == pytest.approx(max_error_hu / 4)
        assert {*reduction.layers, *reduction.held_back} == {"first", "down", "mix", "up", "last"}
        assert all("in int8 it alone gives" in why for why in reduction.held_back.values())
        assert_within(plain_onnxruntime(done.path), original("Small"), max_error_hu)
        counts.append(len(reduction.layers))
        done.path.unlink()
    assert counts[0] > counts[1] > 0


@pytest.mark.parametrize(
    ("name", "fault"), [("Overflows", "overflows"), ("Underflows", "underflows")]
)
def test_layers_beyond_fp16s_range_are_named_and_kept_in_fp32(export, name, fault):
    reduction = export(name, precision="fp16").spec.reduction
    assert set(reduction.layers) == {"mix", "up", "last"}
    assert fault in reduction.held_back["first"] and "fp16" in reduction.held_back["down"]


def test_an_overflow_that_the_search_missed_is_caught_in_the_graph(export, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration.LayerStatistics, "fp16_fault", lambda self: None)
    monkeypatch.setattr(search.Search, "_deviations", lambda *arguments: [])
    export("Small", precision="fp16", max_error=0.05).path.unlink()
    with pytest.raises(VerificationError, match="in fp16 failed verification"):
        export("Overflows", precision="fp16", max_error=0.05)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8"])
def test_a_model_that_cannot_meet_the_budget_is_refused(export, tmp_path, precision):
    with pytest.raises(VerificationError, match=f"(?s)No layer.*conv: in {precision} it alone"):
        export("Cancels", precision=precision)
    assert not list(tmp_path.iterdir())


def test_auto_gives_such_a_model_fp32_and_says_why(user_models, tmp_path):
    options = ("--range", *RANGE, "--res", 32, "--precision", "auto", "-o", tmp_path / "m.onnx")
    done = cli("export", f"{user_models}:Cancels", *options)
    assert done.returncode == 0, done.stderr
    assert "int8: not timed; lost: No layer" in done.stdout and "fp32 throughout" in done.stdout
    spec = resolve(tmp_path / "m.onnx").spec
    assert (spec.precision, spec.verification.tolerance) == ("fp32", 0.05)


def test_a_mix_that_fails_on_unseen_images_is_fitted_again(export, original, monkeypatch):
    monkeypatch.setattr(autotuning, "MARGINS", ((100, 100), *autotuning.MARGINS))
    done = export("Small", precision="int8", max_error=0.02)
    assert done.spec.reduction.held_back
    assert_within(plain_onnxruntime(done.path), original("Small"), 0.02)


@pytest.mark.parametrize("fastest", ["fp32", "int8"])
def test_auto_keeps_the_fastest(export, monkeypatch, fastest):
    def race(self, candidates):
        return [1 if candidate.name == fastest else 2 for candidate in candidates]

    monkeypatch.setattr(autotuning.Autotuner, "_time", race)
    spec = export("Small", precision="auto").spec
    assert spec.precision == fastest
    assert [trial.precision for trial in spec.reduction.trials if not trial.lost] == [fastest]
    assert {trial.precision for trial in spec.reduction.trials} >= {"fp32", "fp16", "bf16", "int8"}


def test_a_choice_is_cached_by_budget_and_recorded_in_the_series(tiny, tmp_path):
    write_ct(tmp_path / "in.dcm", UNSEEN[0, 0].astype(np.int16))
    done = toolkit.denoise(
        tmp_path / "in.dcm", tmp_path / "out.dcm", model=tiny, precision="int8", max_error=5
    )
    assert done.specs[40, 56].reduction.budget.rms == 5
    description = pydicom.dcmread(tmp_path / "out.dcm").DerivationDescription
    assert "in int8 (verified to 5 HU RMS)" in description
    python(
        "import sys, toolkit\n"
        f"load = lambda hu: toolkit.load({str(tiny)!r}, precision='int8', max_error=hu)\n"
        "assert (d := load(5)).prepare(40, 56).precision == d.spec.precision == 'int8'\n"
        "assert 'torch' not in sys.modules\n"
        "from toolkit.compiler import pipeline\n"
        "pipeline.make_program = lambda *arguments: sys.exit(0)\n"
        "load(4).prepare(40, 56)\n"
        "sys.exit('It took the mix of another budget.')"
    )


def test_data_is_split_between_calibration_and_verification(export, tmp_path):
    np.savez(tmp_path / "p.npz", low=UNSEEN[:5, 0], full=UNSEEN[:5, 0])
    spec = export("Small", precision="int8", data=tmp_path / "p.npz").spec
    assert spec.reduction.data_slices == 2
    assert sum(case.case.startswith("data") for case in spec.verification.cases) == 3
    spec = resolve("ct-dfds").spec
    slices = inputs.read_slices(tmp_path / "p.npz", spec, calibrating=True)
    seen = inputs.calibration_images(spec, slices) + inputs.tuning_images(spec, slices)
    unseen = inputs.verification_cases(spec, slices, reduced=True).values()
    assert not {x.tobytes() for x in seen} & {x.tobytes() for x in unseen}


def test_a_model_without_a_unit_has_a_share_of_its_range(export, original, tmp_path):
    done = export("Small", precision="int8", range=(0, 1))
    assert (done.spec.unit, done.spec.reduction.budget.rms) == (None, 0.001)
    images = in_unit(UNSEEN, done.spec)
    assert_within(toolkit.load(done.path)(images), original("Small", images, (0, 1)), 0.001)
    write_ct(tmp_path / "in.dcm", UNSEEN[0, 0].astype(np.int16))
    with pytest.raises(ToolkitError, match="takes values from 0 to 1"):
        toolkit.denoise(tmp_path / "in.dcm", tmp_path / "out.dcm", model=done.path)
    done.path.unlink()
    with pytest.raises(ToolkitError, match="share of its range"):
        export("Small", precision="int8", range=(0, 1), max_error=3)
    with pytest.raises(VerificationError, match="5e-05 of the range"):
        export("WrongWhenExported", range=(0, 1))


def test_a_file_keeps_its_precision_and_is_probed_on_each_machine(export, monkeypatch):
    path = export("Small", precision="int8").path
    assert max_error(toolkit.load(path, precision="auto", max_error=2)(UNSEEN), UNSEEN) > 1
    with pytest.raises(ToolkitError, match="is in int8"):
        toolkit.load(path, precision="fp32")
    with pytest.raises(ToolkitError, match="verified to 1 HU RMS"):
        toolkit.load(path, precision="int8", max_error=0.5)
    with pytest.raises(ToolkitError, match="errors of its own"):
        toolkit.verify(path, path)
    monkeypatch.setattr(openvino, "check", lambda device: "another CPU")
    monkeypatch.setattr(openvino.WholeGraph, "run", lambda self, batch: batch + 2)
    with pytest.raises(VerificationError, match="stored probe"):
        toolkit.load(path)


@no_fp16
def test_a_precision_that_the_runtime_lacks_is_refused(tiny, tiny_onnx):
    for options, message in [
        ({"precision": "fp16"}, "openvino has no fp16 arithmetic"),
        ({"precision": "bf16", "runtime": "onnxruntime"}, "onnxruntime has no bf16"),
        ({"precision": "auto", "runtime": "torch"}, "torch runs only fp32"),
    ]:
        with pytest.raises(UnavailableError, match=message):
            toolkit.load(tiny, **options)
    with pytest.raises(ToolkitError, match="start from its checkpoint"):
        toolkit.load(tiny_onnx, precision="int8")


@pytest.mark.parametrize(
    "options",
    [("--max-error", 3), *(("--precision", "auto", "--max-error", n) for n in (0, "nan", "inf"))],
)
def test_a_budget_that_makes_no_sense_is_wrong_usage(options, tmp_path):
    done = cli("export", *options, cwd=tmp_path)
    assert done.returncode == 2 and "max-error" in done.stderr


@needs("int8")
def test_bench_adds_a_case_for_each_budget_with_errors_on_the_data(user_models, tmp_path):
    np.savez(tmp_path / "p.npz", low=UNSEEN[:2, 0], full=UNSEEN[:2, 0] + 10)
    options = {"res": (40, 56), "runs": 1, "range": RANGE, "data": tmp_path / "p.npz"}
    result = toolkit.benchmark(
        f"{user_models}:Small", precision="int8", max_error=[1, 0.02], **options
    )
    timed = [case for case in result.models[0].cases if case.status == "ok"]
    loose, tight = (case for case in timed if case.precision == "int8")
    assert (loose.max_error, tight.max_error, result.errors_on) == (1, 0.02, "data")
    assert 1 > loose.error_rms_hu > tight.error_rms_hu > 0 and abs(loose.psnr_loss_db) < 0.5
    best = min(case.median_ms for case in timed if case.variant == "plain")
    assert loose.speedup_any == pytest.approx(best / loose.median_ms)
    with pytest.raises(ToolkitError, match="Use --res 40x56"):
        toolkit.benchmark(f"{user_models}:Small", **options | {"res": 64})
