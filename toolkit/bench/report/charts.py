"""A report's curves as pictures."""

import base64
import io

from toolkit.bench.plots import drawing
from toolkit.bench.report.evidence import Curve, Topic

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
