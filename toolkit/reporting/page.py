"""A report as one HTML file, which may load nothing and run no script but its own."""

import base64
import hashlib
import io
from pathlib import Path

import jinja2
import numpy as np

from toolkit.bench.plots import drawing
from toolkit.bench.tables import model_tables
from toolkit.images.preview import DIFFERENCE_HU, SOFT_TISSUE_HU
from toolkit.quality.intervals import Interval
from toolkit.reporting.evidence import Curve, Measure, Report, Topic
from toolkit.runtimes import Batch

HERE = Path(__file__).parent
# Pixels are stored as 16-bit multiples of this.
STEP = {"HU": 1 / 8, None: 1 / 8192}
# The ends of each window, and how far from 0 the difference is shown.
WINDOWS: dict[str | None, dict[str, tuple[float, float, float]]] = {
    "HU": {
        "Soft tissue": (*SOFT_TISSUE_HU, DIFFERENCE_HU[1]),
        "Narrow": (-40, 40, 50),
        "Brain": (0, 80, 20),
        "Lung": (-1350, 150, 100),
        "Bone": (-500, 1300, 100),
    },
    None: {"Whole range": (0, 1, 0.2), "Dark half": (0, 0.5, 0.1), "Bright half": (0.5, 1, 0.1)},
}


def page(report: Report, pictures: dict[str, Batch]) -> str:
    """Each picture is (before and after, H, W)."""
    script, unit = (HERE / "viewer.js").read_text("utf-8"), report.identity.unit
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(HERE), autoescape=True, undefined=jinja2.StrictUndefined
    )
    return templates.get_template("page.html").render(
        report=report,
        viewer={
            "step": STEP[unit],
            "unit": unit or "of the range",
            "windows": list(WINDOWS[unit].values()),
            "pictures": [_packed(images, STEP[unit]) for images in pictures.values()],
        },
        picture_names=list(pictures),
        window_names=list(WINDOWS[unit]),
        speed_tables=model_tables(report.speed),
        script=script,
        script_sha256=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        chart=chart,
        figure=figure,
        finding=finding,
    )


def figure(measure: Measure, value: Interval, *, margin: bool = True) -> str:
    digits = {"HU": 1 + margin, "1/mm": 3}.get(measure.unit, 2)
    sign = "+" if value is measure.change else ""
    return f"{value.mean:{sign}z.{digits}f}" + f" ± {value.margin:.{digits}f}" * margin


def finding(measure: Measure) -> str:
    before, after = (figure(measure, x, margin=False) for x in (measure.before, measure.after))
    return f"{measure.name}: from {before} to {after} {measure.unit.replace('1/', 'per ')}".strip()


def _packed(images: Batch, step: float) -> dict[str, int | str]:
    limits = np.iinfo(np.int16)
    values = np.rint(images / step).clip(limits.min, limits.max).astype("<i2")
    pixels = base64.b64encode(values.tobytes()).decode()
    return {"height": images.shape[1], "width": images.shape[2], "pixels": pixels}


BEFORE, AFTER = "#777777", "#0b62b8"
FREQUENCY = "Frequency, 1/mm"
AXES = {
    "noise": (FREQUENCY, "NPS, HU² mm²"),
    "resolution": (FREQUENCY, "TTF"),
    "detectability": ("Share of the full dose", "d'"),
}
INCHES = (3.4, 2.5)


def chart(topic: Topic, curves: list[Curve]) -> str | None:
    """A panel for each curve of `topic`, as a data URL."""
    own = [curve for curve in curves if curve.topic == topic]
    if not own:
        return None
    columns = 3 if len(own) % 3 == 0 else len(own)
    with drawing(len(own), file := io.BytesIO(), "svg", columns, INCHES) as all_axes:
        for axes, curve in zip(all_axes, own, strict=True):
            lines = (
                ("Before", curve.before, curve.before_margin, BEFORE, "--"),
                ("After", curve.after, curve.after_margin, AFTER, "-"),
            )
            for label, values, margins, colour, style in lines:
                axes.errorbar(curve.x, values, margins, label=label, c=colour, ls=style, capsize=3)
            axes.set(title=curve.name, xlabel=AXES[topic][0], ylabel=AXES[topic][1])
            axes.set(xlim=(0, None), ylim=(0, None))
        all_axes[0].legend(frameon=False)
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"
