"""Scans phantoms again and again, and measures them before and after a denoiser."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from toolkit.datasets.patients import Sample
from toolkit.errors import Progress
from toolkit.quality import observer, spectrum
from toolkit.quality.resolution import RodEdge, falls_to
from toolkit.reporting.evidence import Curve, Measure, Physics, measure
from toolkit.simulation.ct import Scanner
from toolkit.simulation.phantoms import INSERT_PITCH_MM, INSERTS, KERNEL, ROD_MM, Disc, Phantoms
from toolkit.simulation.projector import Array
from toolkit.spec import FLOOR_HU, Size

DOSES = (0.1, 0.25, 0.5, 1.0)
SMALLEST_SIDE = 256
REGION_PIXELS, MOST_REGIONS, TISSUE_HU = 64, 16, (-200, 300)
EDGE_REACH_MM, SAMPLED_MM, RIM_MM = 10, 20, 120
ADDED_DOSE = 0.5
"""Noise is added to a user's slice as if its dose fell to this share."""

Table = NDArray[Any]


def run_physics(
    denoise: Callable[[Array], Array],
    size: Size,
    dose: float,
    repeats: int,
    anatomy: Sample | None,
    progress: Progress,
) -> tuple[Physics, dict[str, Array]]:
    """The figures, and one scan of each phantom as (before and after, H, W)."""
    study = _Study(denoise, Phantoms(size), dose, repeats, progress)
    study.rods()
    study.low_contrast()
    study.structured(anatomy)
    physics = Physics(
        dose=dose,
        repeats=repeats,
        pixel_mm=study.phantoms.pixel_mm,
        measures=study.measures,
        curves=study.curves,
    )
    return physics, study.pictures


class _Study:
    def __init__(
        self,
        denoise: Callable[[Array], Array],
        phantoms: Phantoms,
        dose: float,
        repeats: int,
        progress: Progress,
    ) -> None:
        self.denoise, self.phantoms, self.progress = denoise, phantoms, progress
        self.dose, self.repeats = dose, repeats
        self.rng = np.random.default_rng(0)
        self.measures: list[Measure] = []
        self.curves: list[Curve] = []
        self.pictures: dict[str, Array] = {}

    def rods(self) -> None:
        """Each noise is also scanned negated, which cancels all that is linear in it."""
        phantoms = self.phantoms
        clean = phantoms.drawn(phantoms.water, phantoms.rods)
        edges = [
            RodEdge(phantoms.distances_mm(rod), ROD_MM / 2, EDGE_REACH_MM, phantoms.pixel_mm)
            for rod in phantoms.rods
        ]
        materials = [phantoms.disc(0, 0, 0), *phantoms.rods]
        places = [self._sampled(disc) for disc in materials + phantoms.ring(RIM_MM, 0, (0,) * 4)]
        spreads, means, flat = [], [], []
        for noise in self._noises("rods", clean, self.dose, self.repeats // 2):
            first, second = (self._scan(clean + sign * noise) for sign in (1, -1))
            self.pictures.setdefault("Rods", first)
            both = (first + second) / 2
            spreads.append([[edge.spread(image) for edge in edges] for image in both])
            means.append([[image[p].mean() for p in places[: len(materials)]] for image in both])
        for noise in self._noises("water", phantoms.water, self.dose, self.repeats // 2):
            both = np.mean([self._scan(phantoms.water + sign * noise) for sign in (1, -1)], 0)
            flat.append([[image[p].mean() for p in (places[0], *places[-4:])] for image in both])
        for i, (rod, edge) in enumerate(zip(phantoms.rods, edges, strict=True)):
            self._resolution(rod, edge, np.array(spreads)[:, :, i])
        for i, disc in enumerate(materials):
            name = f"The {disc.hu:+g} HU rod" if disc.hu else "Water"
            scans = np.array(means, float)[:, :, i]
            self._add("accuracy", name, "HU", np.mean, scans, float(disc.hu), least=1)
        name = "Uniformity: the rim's largest difference from the centre"
        self._add("accuracy", name, "HU", _unevenness, np.array(flat, float), "lower", least=1)

    def low_contrast(self) -> None:
        """The same noise is scanned with and without the inserts."""
        phantoms = self.phantoms
        clean = phantoms.drawn(phantoms.water, phantoms.inserts)
        side = 2 * int(INSERT_PITCH_MM / phantoms.pixel_mm / 2) - 1
        kinds = [[d for d in phantoms.inserts if (d.diameter_mm, d.hu) == kind] for kind in INSERTS]
        readers = [_Reader(discs, side, phantoms.pixel_mm) for discs in kinds]
        doses, found = sorted({*DOSES, self.dose}), []
        regions = _regions(phantoms.water)
        for dose in doses:
            read, cut = [], []
            for noise in self._noises(f"inserts at {dose:g}", phantoms.water, dose, self.repeats):
                pair = np.stack([self._scan(x + noise) for x in (clean, phantoms.water)], 1)
                read.append([reader.read(pair) for reader in readers])
                if dose == self.dose:
                    self.pictures.setdefault("Low-contrast inserts", pair[:, 0])
                    cut.append(regions(pair[:, 1]))
            if dose == self.dose:
                self._noise("water", np.array(cut), phantoms.pixel_mm)
            for i, (mm, hu) in enumerate(INSERTS):
                scans, insert = np.array([each[i] for each in read]), f"{mm} mm at {hu} HU"
                name = f"d' of {insert}, dose {dose:g}"
                found.append(
                    self._add("detectability", name, "", _seen, scans, "higher", share=0.02)
                )
                if dose == self.dose:
                    name = f"Contrast of {insert}"
                    self._add("accuracy", name, "HU", _contrast, scans, "unchanged", share=0.05)
        for i, (mm, hu) in enumerate(INSERTS):
            own = found[i :: len(INSERTS)]
            self.curves.append(
                Curve(
                    topic="detectability",
                    name=f"{mm} mm at {hu} HU",
                    x=doses,
                    before=[m.before.mean for m in own],
                    after=[m.after.mean for m in own],
                    before_margin=[m.before.margin or 0 for m in own],
                    after_margin=[m.after.margin or 0 for m in own],
                )
            )

    def structured(self, anatomy: Sample | None) -> None:
        """What a network does to noise on a flat may not hold among structures."""
        clean, count = self.phantoms.textured(), self.repeats // 2
        regions, cut = _regions(clean), []
        for noise in self._noises("texture", clean, self.dose, count):
            self.pictures.setdefault("Texture", scan := self._scan(clean + noise))
            cut.append(regions(scan))
        self._noise("texture", np.array(cut), self.phantoms.pixel_mm)
        if anatomy is not None:
            scanner = Scanner(anatomy.full, anatomy.pixel_mm)
            regions, cut = _regions(anatomy.full), []
            kernel = scanner.own_kernel() or KERNEL
            for done in range(count):
                self.progress("Scanning your slice", done, count)
                noisy = scanner.at_dose(ADDED_DOSE, kernel, self.rng)
                cut.append(regions(np.stack([noisy, self.denoise(noisy)])))
            self._noise("your slice", np.array(cut), anatomy.pixel_mm)

    def _noise(self, where: str, regions: Table, pixel_mm: float) -> None:
        """`regions` is (scans, before and after, regions, side, side)."""
        noise = spectrum.noise_of(regions.astype(float))
        rings = spectrum.ring_means(spectrum.power_spectrum(noise, pixel_mm).mean(2))
        frequencies = spectrum.ring_frequencies(REGION_PIXELS, pixel_mm)

        def mean_frequency(some: Table) -> float:
            return float((some @ frequencies).sum() / (some.sum() or 1))

        name, squares = f"Noise in {where}", (noise**2).mean((2, 3, 4))
        self._add("noise", name, "HU", lambda x: x.mean() ** 0.5, squares, "lower", share=0.02)
        name = f"Mean frequency of the noise in {where}"
        self._add("noise", name, "1/mm", mean_frequency, rings, "unchanged", share=0.1)
        before, after = rings.mean(0).tolist()
        x = frequencies.tolist()
        self.curves.append(Curve(topic="noise", name=where, x=x, before=before, after=after))

    def _resolution(self, rod: Disc, edge: RodEdge, spreads: Table) -> None:
        def frequency(level: float, some: Table) -> float:
            return falls_to(level, edge.frequencies, edge.transfer(some.mean(0)))

        for level in (0.5, 0.1):
            name, statistic = f"TTF {level:.0%} at {rod.hu:+g} HU", partial(frequency, level)
            self._add("resolution", name, "1/mm", statistic, spreads, "higher", share=0.05)
        before, after = (edge.transfer(spread).tolist() for spread in spreads.mean(0))
        x, name = edge.frequencies.tolist(), f"{rod.hu:+g} HU"
        self.curves.append(Curve(topic="resolution", name=name, x=x, before=before, after=after))

    def _add(self, *how: Any, **limits: Any) -> Measure:
        self.measures.append(measure(*how, **limits))
        return self.measures[-1]

    def _noises(self, what: str, clean: Array, dose: float, count: int) -> Iterator[Array]:
        scanner = Scanner(clean, self.phantoms.pixel_mm)
        for done in range(count):
            self.progress(f"Scanning {what}", done, count)
            yield scanner.whole_noise(dose, KERNEL, self.rng)

    def _scan(self, image: Array) -> Array:
        image = image.clip(FLOOR_HU)
        return np.stack([image, self.denoise(image)])

    def _sampled(self, disc: Disc) -> Table:
        return self.phantoms.distances_mm(disc) < SAMPLED_MM / 2


class _Reader:
    """Reduces the regions around some inserts to the observer's channels, then the mean inside."""

    def __init__(self, discs: list[Disc], side: int, pixel_mm: float) -> None:
        self.side, width = side, discs[0].diameter_mm / pixel_mm
        self.corners = np.array([(disc.row, disc.column) for disc in discs]).T - side // 2
        offsets = np.arange(side) - side // 2
        inside = np.hypot(offsets[:, None], offsets).reshape(-1, 1) <= width / 2
        self.weights = np.hstack([observer.laguerre_gauss(side, width), inside / inside.sum()])

    def read(self, images: Array) -> Table:
        regions = _cut(images, self.side, *self.corners)
        return np.asarray(regions.reshape(*regions.shape[:-2], -1) @ self.weights)


def _seen(scans: Table) -> float:
    """`scans` is (scans, with and without, places, what `_Reader` reads)."""
    return observer.detectability(scans[:, 0, :, :-1], scans[:, 1, :, :-1])


def _contrast(scans: Table) -> float:
    return float(np.mean(scans[:, 0, :, -1] - scans[:, 1, :, -1]))


def _unevenness(scans: Table) -> float:
    centre, *rim = scans.mean(0)
    return float(np.abs(np.subtract(rim, centre)).max())


def tissue_corners(image: Array) -> tuple[Table, Table]:
    """The rows and columns at which the most central regions of soft tissue start."""
    side = REGION_PIXELS
    counts = np.array(image.shape) // side
    start = (np.array(image.shape) - counts * side) // 2
    rows, columns = (start[:, None] + np.indices(tuple(counts)).reshape(2, -1) * side).astype(int)
    if not len(rows):
        return rows, columns
    regions = _cut(image, side, rows, columns)
    soft = ((TISSUE_HU[0] < regions) & (regions < TISSUE_HU[1])).mean((1, 2)) > 0.9
    off = np.hypot(rows + (side - image.shape[0]) / 2, columns + (side - image.shape[1]) / 2)
    chosen = [i for i in np.argsort(off) if soft[i]][:MOST_REGIONS]
    return rows[chosen], columns[chosen]


def _regions(clean: Array) -> Callable[[Array], Table]:
    corners = tissue_corners(clean)
    return lambda images: _cut(images, REGION_PIXELS, *corners)


def _cut(images: Array, side: int, rows: Table, columns: Table) -> Table:
    return sliding_window_view(images, (side, side), (-2, -1))[..., rows, columns, :, :]
