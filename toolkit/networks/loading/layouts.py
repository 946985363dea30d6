"""Published checkpoints: how to recognise each, read its keys and scale its input."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from toolkit.errors import ToolkitError
from toolkit.networks.loading.checkpoint import Stored
from toolkit.networks.loading.options import Range
from toolkit.networks.loading.weight_sets import Tensors

Arguments = dict[str, Any]

UNIT_RANGE = (0.0, 1.0)
# Training adds noise to images from 0 to 1, and does not clip them.
NOISY_RANGE = (-2.0, 3.0)
TWELVE_BITS = (-1024.0, 3072.0)
LDCT_MEAN, LDCT_STD = 481.45419786099086 - 1024, 502.18507379395044
LDCT_RANGE = (LDCT_MEAN, LDCT_MEAN + LDCT_STD)


def _as_it_is(tensors: Tensors) -> tuple[Arguments, Tensors]:
    return {}, tensors


@dataclass(frozen=True)
class Layout:
    """A checkpoint of one of `networks` that has a key starting with `mark`.

    `convert` gives the network's arguments, and the tensors as it names them. `range` and `clamp`
    are as the options of those names. With `becomes`, it is really of that network.
    """

    name: str
    networks: tuple[str, ...]
    mark: str = ""
    range: Range | None = None
    clamp: Range | None = None
    convert: Callable[[Tensors], tuple[Arguments, Tensors]] = _as_it_is
    becomes: str | None = None


def _dncnn(**fixed: Any) -> Callable[[Tensors], tuple[Arguments, Tensors]]:
    def convert(tensors: Tensors) -> tuple[Arguments, Tensors]:
        tensors = {name.replace("model.", "dncnn.", 1): t for name, t in tensors.items()}
        first = tensors.get("dncnn.0.weight")
        if first is None or first.ndim != 4:
            return fixed, tensors
        depth = sum(tensor.ndim == 4 for tensor in tensors.values())
        return {"depth": depth, "width": len(first), "channels": first.shape[1], **fixed}, tensors

    return convert


def _tensorflow(tensors: Tensors) -> tuple[Arguments, Tensors]:
    return {}, {
        name.removeprefix("generator_model/").replace("/kernel", ".weight"): (
            tensor.permute(3, 2, 0, 1) if tensor.ndim == 4 else tensor
        )
        for name, tensor in tensors.items()
    }


def _used_blocks(tensors: Tensors) -> tuple[Arguments, Tensors]:
    """DRAN's code never calls two of its blocks, so they were never trained."""
    return {}, {n: t for n, t in tensors.items() if not n.startswith(("block2.", "block3."))}


def _without_last_relu(tensors: Tensors) -> tuple[Arguments, Tensors]:
    return {"last_relu": False}, tensors


LDCT = "ldct-benchmark"
_STANDARDISED: Arguments = {"range": LDCT_RANGE, "clamp": TWELVE_BITS}
_UNITLESS: Arguments = {"range": UNIT_RANGE, "clamp": NOISY_RANGE}
# The first that fits is taken.
LAYOUTS = (
    Layout("kair", ("dncnn",), "model.0.", **_UNITLESS, convert=_dncnn(norm=False, bias="all")),
    Layout("cszn", ("dncnn",), "dncnn.0.bias", **_UNITLESS, convert=_dncnn(bias="first", eps=1e-4)),
    Layout("saoyan", ("dncnn",), "dncnn.0.", **_UNITLESS, convert=_dncnn()),
    Layout("ssinyu", ("redcnn",), range=TWELVE_BITS),
    Layout("official", ("ctformer",), range=TWELVE_BITS),
    Layout("official", ("dran",), **_UNITLESS, convert=_used_blocks),
    Layout("official", ("mapnn",), "generator_model/", convert=_tensorflow),
    Layout(LDCT, ("redcnn", "qae"), **_STANDARDISED, convert=_without_last_relu),
    Layout(LDCT, ("cnn10", "wganvgg", "resnet", "dugan", "transct-ldct"), **_STANDARDISED),
    Layout(LDCT, ("transct",), "conv_encoder_lf.", **_STANDARDISED, becomes="transct-ldct"),
)


def recognise(network: str, stored: Stored, asked: str | None) -> Layout | None:
    """The layout that was asked for, or the one that `stored` has, unless it is none of these."""
    known = [layout for layout in LAYOUTS if network in layout.networks]
    if asked is not None:
        for layout in known:
            if layout.name == asked:
                return layout
        names = ", ".join(layout.name for layout in known)
        step = f"Choose from: {names}." if known else "Drop --layout."
        raise ToolkitError(f"{network} has no layout {asked!r}.\n{step}")
    if {"args", "iteration", "model_state_dict"} <= stored.beside.keys():
        # It was saved by ldct-benchmark, whose RED-CNN has the same keys as another.
        known = [layout for layout in known if layout.name == LDCT]
        if getattr(stored.beside["args"], "data_norm", "meanstd") != "meanstd":
            known = [replace(layout, range=None) for layout in known]
    fitting = (each for each in known if any(key.startswith(each.mark) for key in stored.tensors))
    return next(fitting, None)
