import numpy as np
import pytest

from toolkit import VerificationError
from toolkit.spec import Spec
from toolkit.validation import inputs, parity

SPEC = Spec(network="any", range=(-1400, 3071), normalize=(0, 400), size=(64, 64), batch=1)


@pytest.mark.parametrize(("error", "words"), [(0.06, "errors up to 0.06 HU"), (np.nan, "NaN")])
def test_one_wrong_pixel_fails_a_verification_in_fp32(error, words):
    cases, reference = {"blank": np.zeros((1, 1, 64, 64), "f4")}, parity.Reference(np.copy, "onnx")
    spot = np.eye(1, 64 * 64, 100).reshape(1, 1, 64, 64) > 0
    passed = parity.compare("m", {"runtime": lambda x: x + 0.04 * spot}, reference, cases, SPEC)
    assert passed.cases[0].max == pytest.approx(0.04)
    with pytest.raises(VerificationError, match=words):
        parity.compare("m", {"runtime": lambda x: np.where(spot, error, x)}, reference, cases, SPEC)


def test_a_reduced_precision_is_verified_on_hard_images_that_it_was_not_tuned_on():
    cases = inputs.verification_cases(SPEC, inputs.Slices(), reduced=True).values()
    tuned = inputs.calibration_images(SPEC, inputs.Slices())
    assert not {case.tobytes() for case in cases} & {image.tobytes() for image in tuned}
    values = np.concatenate([case.ravel() for case in cases])
    # Padding, unclipped air, tissue, and metal on an extended scale.
    assert np.histogram(values, [-4000, -1400, -1024, 3072, 10000])[0].all()
