"""Prints what a command did: a job's counts, a verification, or the choice of a precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from toolkit.cli.display import say, table
from toolkit.errors import IncompleteError
from toolkit.spec import Spec, Verification

if TYPE_CHECKING:
    from toolkit.jobs.run import Result


def counted(done: "Result") -> str:
    """List what was left out, and return how much was written, if anything."""
    for path, reason in done.skipped.items():
        say(f"Skipped {path}: {reason}.")
    if done.complete:
        say(f"{done.complete} series in {done.output} were already complete.")
    slices = f"{done.slices} slice{'s' * (done.slices > 1)} in {done.series} series"
    return slices if done.series else ""


@contextmanager
def summarised() -> Iterator[None]:
    """A job that fails in part has still done the rest."""
    try:
        yield
    except IncompleteError as error:
        if counts := counted(error.result):
            say(f"Wrote {error.result.output}: {counts}.")
        raise


def show_verification(passed: Verification, spec: Spec) -> None:
    form = ".5f" if spec.unit else ".1e"
    rows = [
        (
            d.case,
            "x".join(map(str, d.shape)),
            f"{d.rms:{form}}",
            f"{d.max:{form}}",
            f"{d.bias:+{form}}",
        )
        for d in passed.cases
    ]
    unit = f" {spec.unit}" if spec.unit else ""
    table(("Input", "Shape"), (f"RMS{unit}", f"Max{unit}", f"Bias{unit}"), rows)
    reference = {"pytorch": "the PyTorch module", "onnx": "the ONNX file"}[passed.against]
    runtimes = " and ".join(passed.runtimes)
    say(f"Verified on {runtimes}: within {spec.amount(passed.tolerance)} of {reference}.")
    for case in passed.cases:
        if case.fp32_error is not None:
            say(
                f"  On {case.case}, PyTorch in fp32 is itself {spec.amount(case.fp32_error)} from "
                "its float64 result, so that row is against the float64 one, with a wider limit."
            )


def show_layout(spec: Spec) -> None:
    """Say what was assumed about a checkpoint that does not describe itself."""
    if spec.layout is not None:
        low, high = spec.normalize
        scale = f"sees {low:g} and {high:g} HU as 0 and 1" if spec.unit else "takes 0 to 1"
        say(f"Layout: {spec.layout}, which {scale}. If yours differs, give --layout or --range.")


def show_reduction(spec: Spec, *, layers: bool) -> None:
    """With `layers`, also say why each one that was held back was."""
    if (reduction := spec.reduction) is None:
        return
    budget = reduction.budget
    if reduction.layers or reduction.timed_on:
        say(
            f"Budget: {spec.amount(budget.rms)} RMS, {budget.max:.3g} at any pixel, "
            f"{budget.bias:.3g} bias."
        )
    if reduction.timed_on:
        say(f"Timed on {reduction.timed_on}:")
    for trial in reduction.trials:
        if not reduction.timed_on:
            say(f"{trial.lost}.")
            continue
        time = "not timed" if trial.latency_ms is None else f"{trial.latency_ms:.3g} ms"
        say(f"  {trial.precision}: {time}; {f'lost: {trial.lost}' if trial.lost else 'chosen'}.")
    say(f"Precision: {reduction.mix()}.")
    for line in reduction.kernel_notes():
        say(line)
    for layer, reason in reduction.held_back.items() if layers else ():
        say(f"  {layer} stays in {reduction.layers.get(layer, 'fp32')}: {reason}.")
