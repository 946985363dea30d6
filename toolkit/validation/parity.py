"""Measures how far an output is from the reference, and refuses what is too far."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from msgspec.structs import astuple, replace

from toolkit.datasets.samples import in_unit
from toolkit.errors import VerificationError
from toolkit.runtimes import Batch
from toolkit.simulation.scenes import phantom
from toolkit.spec import Against, Budget, Deviation, Probe, Shape, Spec, Verification
from toolkit.validation.limits import fp32_tolerance, limits

# Primes, so that the pattern and the samples line up with no window, tile or row.
PROBE_TILE = (61, 67)
PROBE_SAMPLES = 8191

# Where PyTorch's own error in fp32 exceeds the limit, an artifact may have so many times that,
# but no more than so many times the limit of fp32.
OWN_ERRORS, MOST_LIMITS = 3, 20

Run = Callable[[Batch], Batch]


@dataclass(frozen=True)
class Reference:
    """What an artifact should equal. `in_float64` gives None where that cannot be had."""

    run: Run
    against: Against
    in_float64: Callable[[Batch], Batch | None] = lambda batch: None


def deviation(case: str, output: Batch, expected: Batch) -> Deviation:
    n, c, h, w = expected.shape
    if not np.isfinite(output).all():
        return Deviation(case, (n, c, h, w), math.inf, math.inf, math.inf)
    error = output.astype(np.float64) - expected
    rms, largest = np.sqrt(np.mean(error**2)), np.abs(error).max()
    return Deviation(case, (n, c, h, w), float(rms), float(largest), float(error.mean()))


def describe(found: Deviation, spec: Spec) -> str:
    if found.max == math.inf:
        return "NaN or infinite values"
    return f"errors up to {spec.amount(found.max)} (RMS {found.rms:.3g}, bias {found.bias:+.2g})"


def compare(
    name: str,
    runs: Mapping[str, Run],
    reference: Reference,
    cases: Mapping[str, Batch],
    spec: Spec,
) -> Verification:
    """Check every runtime in `runs` on every case, and keep each case's worst deviation."""
    worst, budget = [], limits(spec)
    for case, batch in cases.items():
        outputs = {f"{name} on {runtime}": run(batch) for runtime, run in runs.items()}
        worst.append(judge(case, outputs, batch, reference, spec))
    return Verification(reference.against, tuple(runs), budget.max, tuple(worst))


def judge(
    case: str, outputs: Mapping[str, Batch], batch: Batch, reference: Reference, spec: Spec
) -> Deviation:
    """The worst of the named `outputs` for `batch`, if all are within the limits."""

    def against(expected: Batch, budget: Budget) -> Deviation:
        found = [check(name, case, out, expected, spec, budget) for name, out in outputs.items()]
        return max(found, key=budget.share)

    expected, budget = reference.run(batch), limits(spec)
    try:
        return against(expected, budget)
    except VerificationError:
        exact = reference.in_float64(batch)
        own = math.inf if exact is None else float(np.abs(expected - exact).max())
        # A model that draws random numbers differs from itself too, but not by rounding.
        if exact is None or not math.isfinite(own) or (reference.run(batch) != expected).any():
            raise
    # Nothing can be asked to repeat PyTorch's own rounding, which a norm can magnify without end.
    most = MOST_LIMITS * fp32_tolerance(spec)
    floor = min(OWN_ERRORS * own, most)
    wider = Budget(*(max(limit, floor) for limit in astuple(budget)))
    try:
        return replace(against(exact, wider), fp32_error=own)
    except VerificationError as error:
        if own <= wider.max:
            raise
        raise VerificationError(
            f"The original model is unstable on {case}: rounding alone moves its output by "
            f"{spec.amount(own)}.\nCheck its weights and --range. If it was never trained on bone "
            "or metal, keep them from it with --clamp LO HI."
        ) from error


def check(
    name: str, case: str, output: Batch, expected: Batch, spec: Spec, budget: Budget
) -> Deviation:
    where = f"{case} ({'x'.join(map(str, expected.shape))})"
    check_reference(where, expected)
    reduced = spec.precision != "fp32"
    if output.shape != expected.shape:
        fault = f"its output has the shape {output.shape}"
    else:
        found = deviation(case, output, expected)
        if budget.share(found) <= 1:
            return found
        others = f" (RMS {budget.rms:.3g}, bias {budget.bias:.3g})" if reduced else ""
        fault = (
            f"it gives {describe(found, spec)}, and the limit is {spec.amount(budget.max)}{others}"
        )
    step = "if the model depends on the image's size, export it with --res"
    if reduced:
        step = "on this machine, use --precision auto or fp32 with its checkpoint"
    raise VerificationError(
        f"{name} failed verification on {where}: {fault}.\n"
        f"Do not use it. Check that it comes from this model; {step}."
    )


def check_reference(where: str, expected: Batch) -> None:
    if not np.isfinite(expected).all():
        raise VerificationError(
            f"The original model gives NaN or infinite values on {where}.\n"
            "Check its weights, and the --range that it was trained with."
        )


def probe_input(spec: Spec) -> Batch:
    """A small phantom, repeated over the usual shape."""
    return _repeated(_probe_tile(), spec.usual_shape, spec)


def make_probe(reference: Run, spec: Spec) -> Probe:
    """Record how `reference` answers `probe_input(spec)`."""
    expected = _sample(reference(probe_input(spec)))
    return Probe(spec.usual_shape, _probe_tile(), expected.astype("<f4").tobytes())


def check_probe(name: str, run: Run, probe: Probe, spec: Spec) -> None:
    output = run(_repeated(probe.tile, probe.shape, spec))
    expected = np.frombuffer(probe.expected, "<f4").reshape(1, 1, 1, -1)
    check(name, "its stored probe", _sample(output), expected, spec, limits(spec))


def _probe_tile() -> bytes:
    return phantom((1, 1, *PROBE_TILE)).astype("<i2").tobytes()


def _repeated(tile: bytes, shape: Shape, spec: Spec) -> Batch:
    n, c, h, w = shape
    # The images of a batch lie one below another, so each meets the pattern at another row.
    rows, columns = np.arange(n * c * h) % PROBE_TILE[0], np.arange(w) % PROBE_TILE[1]
    pattern = np.frombuffer(tile, "<i2").reshape(PROBE_TILE)
    return in_unit(pattern[rows[:, None], columns].reshape(shape).astype(np.float32), spec)


def _sample(output: Batch) -> Batch:
    places = np.arange(PROBE_SAMPLES) * (output.size - 1) // (PROBE_SAMPLES - 1)
    return output.ravel()[places].reshape(1, 1, 1, -1)
