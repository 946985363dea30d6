"""Measures how far an output is from the reference, and refuses what is too far."""

from collections.abc import Callable, Mapping

import numpy as np

from toolkit.errors import VerificationError
from toolkit.runtimes import Batch
from toolkit.spec import Against, Deviation, Probe, Shape, Verification

FP32_TOLERANCE_HU = 0.05
# Primes, so that the pattern and the samples line up with no window, tile or row.
PROBE_TILE = (61, 67)
PROBE_SAMPLES = 8191

Run = Callable[[Batch], Batch]


def deviation(case: str, output: Batch, expected: Batch) -> Deviation:
    error = output.astype(np.float64) - expected
    n, c, h, w = expected.shape
    rms, largest = np.sqrt(np.mean(error**2)), np.abs(error).max()
    return Deviation(case, (n, c, h, w), float(rms), float(largest), float(error.mean()))


def compare(
    name: str,
    runs: Mapping[str, Run],
    reference: Run,
    cases: Mapping[str, Batch],
    against: Against,
) -> Verification:
    """Check every runtime in `runs` on every case, and keep each case's worst deviation."""
    worst = []
    for case, batch in cases.items():
        expected = reference(batch)
        found = [_check(f"{name} on {r}", case, run(batch), expected) for r, run in runs.items()]
        worst.append(max(found, key=lambda d: d.max))
    return Verification(against, tuple(runs), FP32_TOLERANCE_HU, tuple(worst))


def make_probe(reference: Run, shape: Shape, pattern: Batch) -> Probe:
    """Record how `reference` answers `pattern`, an image of PROBE_TILE repeated over `shape`."""
    tile = pattern.astype("<i2").tobytes()
    expected = _sample(reference(_probe_input(tile, shape)))
    return Probe(shape, tile, expected.astype("<f4").tobytes())


def check_probe(name: str, run: Run, probe: Probe) -> None:
    output = run(_probe_input(probe.tile, probe.shape))
    expected = np.frombuffer(probe.expected, "<f4").reshape(1, 1, 1, -1)
    _check(name, "its stored probe", _sample(output), expected)


def _probe_input(tile: bytes, shape: Shape) -> Batch:
    n, c, h, w = shape
    # The images of a batch lie one below another, so each meets the pattern at another row.
    rows, columns = np.arange(n * c * h) % PROBE_TILE[0], np.arange(w) % PROBE_TILE[1]
    pattern = np.frombuffer(tile, "<i2").reshape(PROBE_TILE)
    return pattern[rows[:, None], columns].reshape(shape).astype(np.float32)


def _sample(output: Batch) -> Batch:
    places = np.arange(PROBE_SAMPLES) * (output.size - 1) // (PROBE_SAMPLES - 1)
    return output.ravel()[places].reshape(1, 1, 1, -1)


def _check(name: str, case: str, output: Batch, expected: Batch) -> Deviation:
    where = f"{case} ({'x'.join(map(str, expected.shape))})"
    if not np.isfinite(expected).all():
        raise VerificationError(
            f"The original model gives NaN or infinite values on {where}.\n"
            "Check its weights, and the --range that it was trained with."
        )
    if output.shape != expected.shape:
        fault = f"its output has the shape {output.shape}"
    elif not np.isfinite(output).all():
        fault = "it gives NaN or infinite values"
    else:
        found = deviation(case, output, expected)
        if found.max <= FP32_TOLERANCE_HU:
            return found
        fault = (
            f"it is up to {found.max:.3g} HU off (RMS {found.rms:.3g}, bias {found.bias:+.3g}), "
            f"and the limit is {FP32_TOLERANCE_HU} HU"
        )
    raise VerificationError(
        f"{name} failed verification on {where}: {fault}.\nDo not use it. Check that it comes from "
        "this model; if the model depends on the image's size, export it with --res."
    )
