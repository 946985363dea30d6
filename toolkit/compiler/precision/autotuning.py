"""Makes the best program for a precision: fits a mix, tries the kernels, verifies and times."""

import dataclasses
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np
from msgspec.structs import replace

from toolkit import runtimes
from toolkit.compiler import kernel_coverage
from toolkit.compiler.backends import Target, build
from toolkit.compiler.precision.search import Fit, Search
from toolkit.compiler.runners import (
    cpu_runners,
    graph_runner,
    median_times,
    program_runner,
    reference_of,
)
from toolkit.errors import Progress, ToolkitError, ToolkitWarning, VerificationError, first_line
from toolkit.models import Model
from toolkit.networks.contract import Contract
from toolkit.runtimes import Batch
from toolkit.runtimes.torch import Eager
from toolkit.spec import HALVES, Precision, Reduction, Spec, Trial
from toolkit.validation import parity
from toolkit.validation.inputs import Slices, study_shape, verification_cases
from toolkit.validation.limits import VERIFIED_SHARE, Request, limits

Ladder = tuple[Precision, ...]
"""Precisions from the highest down. Each layer goes as far along it as the budget allows."""

# The shares of the budget that a mix may use on the tuning images: at first, and then if it fails.
# The RMS varies least from image to image.
MARGINS = ((0.85, 0.85), (0.8, 0.65), (0.5, 0.4))
# A mix must be this much faster than a simpler one to replace it.
WORTHWHILE = 1.02
LISTED_LAYERS = 8


@dataclasses.dataclass(frozen=True)
class _Candidate:
    name: str
    program: Any
    spec: Spec
    fit: Fit
    run: parity.Run


class Autotuner:
    """Makes a program of `model` with the sizes that `spec` gives."""

    def __init__(
        self,
        model: Model,
        spec: Spec,
        request: Request,
        target: Target,
        slices: Slices,
        progress: Progress,
    ) -> None:
        self._model, self._spec, self._request, self._target = model, spec, request, target
        self._slices, self._progress = slices, progress
        self._budget = request.budget(spec)
        self._cases = verification_cases(spec, slices, reduced=True)
        self._cases["probe"] = parity.probe_input(spec)
        self._expected: dict[str, Batch] = {}

    @cached_property
    def _search(self) -> Search:
        model = _for_study(self._model.module, self._spec)
        return Search(model, self._slices, self._progress, for_cpu=self._target.for_cpu)

    def run(self) -> tuple[Any, Spec]:
        runtime, device = self._target.runtime, self._target.device
        if self._request.precision == "auto":
            assert runtime is not None and device is not None
            return self._fastest(runtime, device)
        if not self._request.reduces:
            chosen = self._with_kernels(self._exact())
            return chosen.program, chosen.spec
        self._exact()
        precision = cast(Precision, self._request.precision)
        # On a GPU, attention is fused only in fp16 or bf16.
        with_fp16 = (precision, device) == ("int8", "cuda")
        chosen = self._passing(("fp16", precision) if with_fp16 else (precision,))
        chosen = self._with_kernels(chosen)
        return chosen.program, chosen.spec

    def _exact(self) -> _Candidate:
        """Build it in fp32. Once it has passed, it stands in for the much slower module."""
        exact = self._build((), Fit())
        self._expected = {case: exact.run(batch) for case, batch in self._cases.items()}
        case, output = next(iter(self._expected.items()))
        outputs, reference = {self._model.name: output}, reference_of(self._model)
        parity.judge(case, outputs, self._cases[case], reference, exact.spec)
        return exact

    def _fastest(self, runtime: str, device: str) -> tuple[Any, Spec]:
        backend = runtimes.backend(runtime)
        halves = [half for half in HALVES if half in backend.precisions(device)]
        ladders: list[Ladder] = [("fp16",), ("bf16",), ("int8",)]
        ladders += [(half, "int8") for half in halves[:1]]
        best = self._with_kernels(self._exact())
        trials = {best.name: Trial(best.name, self._time([best])[0], None)}
        for ladder in ladders:
            try:
                runtimes.check_computes(runtime, device, ladder)
                rival = self._with_kernels(self._passing(ladder, unlike=best))
                best_ms, rival_ms = self._time([best, rival])
            except ToolkitError as error:
                trials[_name(ladder)] = Trial(_name(ladder), None, first_line(error))
                continue
            if best_ms > rival_ms * WORTHWHILE:
                lost = f"{rival.name} took {rival_ms:.3g} ms beside it"
                trials[best.name] = Trial(best.name, best_ms, lost)
                trials[rival.name], best = Trial(rival.name, rival_ms, None), rival
            else:
                lost = f"{best.name} took {best_ms:.3g} ms beside it"
                trials[rival.name] = Trial(rival.name, rival_ms, lost)
            del rival  # Its buffers.
        timed_on = f"{runtime} {backend.check(device)}"
        return best.program, _noting(best.spec, timed_on=timed_on, trials=tuple(trials.values()))

    def _with_kernels(self, ordinary: _Candidate) -> _Candidate:
        """The same mix on our kernels, if they run, pass and win. Its Spec says why not."""
        if ordinary.spec.precision not in ("fp32", "fp16"):
            return ordinary
        ladder: Ladder = ("fp16",) if ordinary.spec.precision == "fp16" else ()
        in_fp16 = ordinary.fit.layers if ladder else None
        found = kernel_coverage.obstacles(self._model.module, self._spec, self._target, in_fp16)
        unfused = {part: reason for part, reason in found.items() if reason}
        if fused := tuple(part for part in found if part not in unfused):
            try:
                rival = self._build(ladder, ordinary.fit, fused)
                self._verify(rival)
                ordinary_ms, rival_ms = self._time([ordinary, rival])
            except ToolkitError as error:
                lost = first_line(error)
                note = f"The fused kernels failed, so the ordinary layers are used: {lost}."
                warnings.warn(note, ToolkitWarning, stacklevel=2)
            else:
                if ordinary_ms > rival_ms * WORTHWHILE:
                    return dataclasses.replace(rival, spec=_noting(rival.spec, unfused=unfused))
                lost = f"the kernels took {rival_ms:.3g} ms, against {ordinary_ms:.3g}"
            unfused |= dict.fromkeys(fused, lost)
        return dataclasses.replace(ordinary, spec=_noting(ordinary.spec, unfused=unfused))

    def _passing(self, ladder: Ladder, unlike: _Candidate | None = None) -> _Candidate:
        """Return a mix that passes on images that it has not seen, or raise the reason."""
        failure, tried = None, []
        for of_rms, of_others in MARGINS:
            budget = replace(self._budget.times(of_others), rms=self._budget.rms * of_rms)
            fit = self._search.fit(ladder, budget)
            if ladder[-1] not in fit.layers.values():
                raise failure or self._nothing_fits(ladder[-1], fit)
            if unlike is not None and fit.layers == unlike.fit.layers:
                raise ToolkitError(f"It comes to the same mix as {unlike.name}.")
            if fit.layers in tried:
                continue
            tried.append(fit.layers)
            candidate = self._build(ladder, fit)
            try:
                self._verify(candidate)
            except VerificationError as error:
                failure = error
            else:
                return candidate
        assert failure is not None
        cause = first_line(failure)
        raise VerificationError(f"{cause}.\nUse --precision auto or fp32, or a larger --max-error.")

    def _build(self, ladder: Ladder, fit: Fit, fused: tuple[str, ...] = ()) -> _Candidate:
        name, target = _name(ladder), self._target
        self._progress(f"Building and verifying {name}{' on fused kernels' * bool(fused)}", 0, None)
        reduction = Reduction(
            budget=self._budget,
            data_slices=len(self._slices.calibrate),
            layers=fit.layers,
            held_back=fit.reasons,
            fused=fused,
        )
        precision = ladder[-1] if ladder else "fp32"
        spec = replace(self._spec, version=2, precision=precision, reduction=reduction)
        program, spec = build(self._model, spec, target, fit.qconfig)
        if target.runtime is None or target.device is None:
            run = next(iter(cpu_runners(program, spec).values()))
        else:
            runner = graph_runner if target.program_kind == "onnx" else program_runner
            run = runner(program, spec, target.runtime, target.device)
        return _Candidate(name, program, spec, fit, run)

    def _verify(self, candidate: _Candidate) -> None:
        name = f"{self._model.name} in {candidate.name}"
        budget = limits(candidate.spec).times(VERIFIED_SHARE)
        for case, batch in self._cases.items():
            output = candidate.run(batch)
            parity.check(name, case, output, self._expected[case], candidate.spec, budget)

    def _time(self, candidates: Sequence[_Candidate]) -> list[float]:
        return median_times([each.run for each in candidates], self._cases["scene 1"])

    def _nothing_fits(self, precision: Precision, fit: Fit) -> ToolkitError:
        name, rms = self._model.name, self._spec.amount(self._budget.rms)
        if not fit.reasons:
            return ToolkitError(
                f"{name} has no nn.Conv2d, nn.ConvTranspose2d or nn.Linear to put in {precision}.\n"
                "Use fp32."
            )
        listed = [f"  {layer}: {why}.\n" for layer, why in fit.reasons.items()][:LISTED_LAYERS]
        return VerificationError(
            f"No layer of {name} can be in {precision} within {rms} RMS.\n{''.join(listed)}"
            "Use --precision auto or fp32, or a larger --max-error."
        )


def _for_study(model: Contract, spec: Spec) -> Contract:
    """A network that fails on small images is studied at the size that it will get."""
    try:
        Eager(model).run(np.zeros(study_shape(model.spec), np.float32))
    except ToolkitError:
        return Contract(model.network, replace(model.spec, size=spec.usual_shape[2:])).eval()
    return model


def _noting(spec: Spec, **facts: Any) -> Spec:
    assert spec.reduction is not None
    return replace(spec, reduction=replace(spec.reduction, **facts))


def _name(ladder: Ladder) -> str:
    return " + ".join(reversed(ladder)) or "fp32"
