"""Chooses the layers that can take a lower precision within a budget."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from toolkit.compiler.passes.manager import folded, rewrite
from toolkit.compiler.passes.quantization import Arithmetic, QConfig
from toolkit.compiler.precision.calibration import calibrate
from toolkit.errors import Progress
from toolkit.networks.contract import Contract
from toolkit.runtimes.torch import Eager
from toolkit.spec import HALVES, Budget, Deviation, Precision
from toolkit.validation import parity
from toolkit.validation.inputs import Slices, calibration_images, tuning_images

# One layer's effect is measured on the first few tuning images.
SENSITIVITY_IMAGES = 3
# So many layers after the first that does not fit are still tried, one by one.
SECOND_CHANCES = 8


@dataclass(frozen=True)
class Fit:
    """A mix, and for each layer that is not in the lowest precision asked for, the reason."""

    qconfig: QConfig = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)

    @property
    def layers(self) -> dict[str, Precision]:
        return {name: arithmetic.precision for name, arithmetic in self.qconfig.items()}


class Search:
    """Tries mixes in PyTorch on small images. `for_cpu` is as for `rewrite`."""

    def __init__(
        self, model: Contract, slices: Slices, progress: Progress, *, for_cpu: bool
    ) -> None:
        self._model, self._for_cpu, self._progress = model, for_cpu, progress
        progress("Calibrating", 0, None)
        self._images = tuning_images(model.spec, slices)
        self._expected = [Eager(model).run(image) for image in self._images]
        for expected in self._expected:
            parity.check_reference("a test image", expected)
        self._statistics = calibrate(folded(model), calibration_images(model.spec, slices))
        self._work = {name: statistics.macs for name, statistics in self._statistics.items()}
        # What each mix gave on each image, and the images with the latest to fail a mix first.
        self._seen: dict[object, dict[int, Deviation]] = {}
        self._hardest = list(range(len(self._images)))
        self._fits: dict[tuple[tuple[Precision, ...], Budget], Fit] = {}

    def fit(self, ladder: Sequence[Precision], budget: Budget) -> Fit:
        """Lower as many layers as `budget` allows to each precision of `ladder` in turn."""
        if not ladder:
            return Fit()
        key = tuple(ladder), budget
        if key not in self._fits:
            self._fits[key] = self._lower(self.fit(ladder[:-1], budget).qconfig, ladder[-1], budget)
        return self._fits[key]

    def _lower(self, base: QConfig, precision: Precision, budget: Budget) -> Fit:
        reasons: dict[str, str] = {}
        if precision == "fp16":
            faults = {
                name: statistics.fp16_fault() for name, statistics in self._statistics.items()
            }
            reasons |= {name: fault for name, fault in faults.items() if fault}
        if precision == "int8":
            reasons |= {name: u.not_int8 for name, u in self._statistics.items() if u.not_int8}
        if precision == "bf16" and not self._for_cpu:
            transposed = [
                name for name, statistics in self._statistics.items() if statistics.transposed
            ]
            reasons |= dict.fromkeys(
                transposed, "TensorRT-RTX has no transposed convolution in bf16"
            )
        order = [name for name in self._statistics if name not in reasons]

        def qconfig(names: Sequence[str]) -> QConfig:
            return {**base, **{n: self._arithmetic(n, precision, base.get(n)) for n in names}}

        def fails(names: Sequence[str]) -> bool:
            self._progress(f"Trying mixes with {precision}", 0, None)
            for image, deviation in self._deviations(qconfig(names), self._hardest):
                if budget.share(deviation) > 1:
                    self._hardest = [image, *(other for other in self._hardest if other != image)]
                    return True
            return False

        if not order or not fails(order):
            return Fit(qconfig(order), reasons)
        shares = {}
        for done, name in enumerate(order):
            self._progress(f"Measuring each layer in {precision}", done, len(order))
            shares[name] = max(map(budget.share, self._sensitivity(name, precision)))
        # Independent errors add as squares. The layers that save most work for theirs come first.
        order.sort(key=lambda name: (shares[name] > 1, shares[name] ** 2 / self._work[name]))
        count = bisect.bisect_left(range(1, len(order)), True, key=lambda n: fails(order[:n]))
        lowered, rest = order[:count], order[count:]
        for i, name in enumerate(rest):
            # One limit is used up, but a later layer may draw on another.
            if 0 < i <= SECOND_CHANCES and shares[name] <= 1 and not fails([*lowered, name]):
                lowered.append(name)
                continue
            worst = max(self._sensitivity(name, precision), key=budget.share)
            alone = parity.describe(worst, self._model.spec)
            reasons[name] = f"in {precision} it alone gives {alone}"
        return Fit(qconfig(lowered), reasons)

    def _arithmetic(self, name: str, precision: Precision, before: Arithmetic | None) -> Arithmetic:
        if precision in HALVES:
            return Arithmetic(precision, attention="fp32" if self._for_cpu else precision)
        statistics = self._statistics[name]
        unsigned = self._for_cpu and bool(statistics.low.min() >= 0)
        return replace(
            before or Arithmetic(),
            precision=precision,
            reach=statistics.int8_reach(),
            unsigned=unsigned,
        )

    def _sensitivity(self, name: str, precision: Precision) -> list[Deviation]:
        qconfig = {name: self._arithmetic(name, precision, None)}
        return [deviation for _, deviation in self._deviations(qconfig, range(SENSITIVITY_IMAGES))]

    def _deviations(
        self, qconfig: QConfig, images: Sequence[int]
    ) -> Iterator[tuple[int, Deviation]]:
        """Those that are known come first. A tighter budget tries many of the same mixes again."""
        key = frozenset((name, each.precision, each.attention) for name, each in qconfig.items())
        seen = self._seen.setdefault(key, {})
        yield from [(i, seen[i]) for i in images if i in seen]
        if missing := [i for i in images if i not in seen]:
            run = Eager(rewrite(self._model, None, for_cpu=self._for_cpu, qconfig=qconfig)).run
            for i in missing:
                seen[i] = parity.deviation("tuning", run(self._images[i]), self._expected[i])
                yield i, seen[i]
