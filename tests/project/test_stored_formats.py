"""Files in each released format, from a tiny random network. Never rewrite them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import toolkit
from helpers import assert_within, max_error
from toolkit.spec import Spec
from toolkit.validation import parity

STORED = Path(__file__).parents[1] / "format_1"


@pytest.mark.parametrize("name", ["model.safetensors", "dynamic.onnx", "cpu.onnx"])
def test_a_stored_model_gives_the_pixels_that_it_gave(name):
    with np.load(STORED / "expected.npz") as stored, toolkit.load(STORED / name) as denoise:
        assert max_error(denoise(stored["image"]), stored["denoised"]) < 0.01


@pytest.mark.filterwarnings("ignore:.*has no .* arithmetic")
@pytest.mark.parametrize("name", ["fp16.onnx", "int8-cpu.onnx"])
def test_a_stored_reduced_model_keeps_its_budget(name):
    denoise = toolkit.load(STORED.with_name("format_2") / name)
    assert denoise.spec.version == 2
    with np.load(STORED / "expected.npz") as stored:
        assert_within(denoise(stored["image"]), stored["denoised"], 1)


def test_a_stored_sidecars_probe_still_fits_its_model():
    spec = Spec.from_json((STORED / "model.engine.json").read_bytes(), "the sidecar")
    denoise = toolkit.load(STORED / "cpu.onnx")
    parity.check_probe("the model", denoise, spec.engine.probe, spec)
    with pytest.raises(toolkit.VerificationError):
        parity.check_probe("the model", lambda batch: denoise(batch) + 0.1, spec.engine.probe, spec)


def test_a_run_that_was_stopped_under_an_earlier_default_range_resumes(tmp_path):
    run, steps = shutil.copytree(STORED / "stopped-run", tmp_path / "run"), []
    model = toolkit.train_model(
        run / "recipe.toml", run / "a.npz", run, progress=lambda _, step, __: steps.append(step)
    )
    assert steps == [4, 5, 6] and toolkit.load(model).spec.range == (-1400, 3071)
