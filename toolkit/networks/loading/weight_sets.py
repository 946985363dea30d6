"""Finds a network's own tensors in a checkpoint, which may also hold their average or a loss."""

import re
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor

from toolkit.errors import ToolkitError, ToolkitWarning
from toolkit.networks.loading.unpickling import StandIn

Tensors = dict[str, Tensor]

WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "stateDictEG", "params")
WRAPPER_MODULES = ("module.", "_orig_mod.")
AVERAGED = re.compile(r"(?i:(?<![a-z])(ema|swa|avg|averaged?|shadow)(?![a-z]))|[a-z](Ema|EMA)")
NETWORK = re.compile(r"(?i)model|net|generator|denoiser|module|_orig_mod|ema")
# A loss, or a count that an averaging wrapper keeps. Neither affects the output, nor do `BATCHES`.
SPARE = re.compile(
    r"(?i)\w*(loss|criteri|percept|vgg|lpips|ssim|discriminator|metric)\w*\..*"
    r"|(.*\.)?(n_averaged|initted|step|num_updates|decay)"
)
BATCHES = ".num_batches_tracked"


def pick(content: Any, path: Path, key: str | None) -> Tensors:
    """The state dict under `key`. By default the averaged one, which is what its authors test."""
    parts = content if isinstance(content, dict) else {}
    found = {name: tensors for name, part in parts.items() if (tensors := _state_dict(part))}
    if key in found:
        return found[key]
    raw = next((name for name in WRAPPER_KEYS if name in found), None)
    averaged = [name for name in found if AVERAGED.search(str(name))]
    if raw is not None:
        averaged = [name for name in averaged if _holds_all(found[name], found[raw])]
        if key is None and not averaged:
            _note_unread(parts, raw, path)
    if averaged and key is None:
        return found[_averaged([*filter(None, [raw]), *averaged], path)]
    if tensors := found[raw] if raw else _state_dict(parts):
        return tensors
    step = f"Give --weights-key, one of: {', '.join(map(str, found))}." if found else None
    raise ToolkitError(
        f"{path} holds no state dict, at its top or under {', '.join(WRAPPER_KEYS)}.\n"
        f"{step or 'Save it with torch.save(model.state_dict(), path).'}"
    )


def fitted(tensors: Tensors, wanted: Tensors, path: Path, prefix: str | None) -> Tensors:
    """Those of `tensors` that are a whole network under one prefix, without it, if any are."""
    # The network itself may have a part called `module`.
    for head in WRAPPER_MODULES:
        if wanted.keys() == {head + name for name in tensors}:
            return {head + name: tensor for name, tensor in tensors.items()}
    heads = _prefixes(tensors, wanted)
    others = [name for name in tensors if not name.startswith(tuple(heads))]
    # A block of a larger network must not pass for the network.
    if not all(map(SPARE.fullmatch, others)):
        heads = [head for head in heads if all(map(NETWORK.search, head[:-1].split(".")))]
    if not (names := [head[:-1] for head in heads]):
        return tensors
    chosen = prefix if prefix in names else _averaged(names, path)
    head = f"{chosen}." if chosen else ""
    copies = tuple(other for other in heads if len(other) > len(head))
    own = {
        n.removeprefix(head): t
        for n, t in tensors.items()
        if n.startswith(head) and not n.startswith(copies)
    }
    return {name: t for name, t in own.items() if name in wanted or not SPARE.fullmatch(name)}


def _prefixes(tensors: Tensors, wanted: Tensors) -> list[str]:
    """Those under which `tensors` has every name, and if possible every shape, that is `wanted`."""
    needed = [name for name in wanted if not name.endswith(BATCHES)]
    first = min(needed, default="")
    heads = sorted(name.removesuffix(first) for name in tensors if f".{name}".endswith(f".{first}"))
    heads = [head for head in heads if all(head + name in tensors for name in needed)]
    alike = [h for h in heads if all(tensors[h + n].shape == wanted[n].shape for n in needed)]
    return alike or heads


def unwrapped(tensors: Tensors) -> Tensors:
    for prefix in WRAPPER_MODULES * 2:
        if all(name.startswith(prefix) for name in tensors):
            tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
    # A part can be compiled by itself.
    return {name.replace("._orig_mod.", "."): tensor for name, tensor in tensors.items()}


def _averaged(names: list[str], path: Path) -> str:
    """The only one of `names`, or the only one that is an average."""
    if len(names) == 1:
        return names[0]
    averaged = [name for name in names if AVERAGED.search(name)]
    # ema-pytorch keeps the raw weights inside its wrapper too.
    averaged = [name for name in averaged if "online" not in name]
    if len(averaged) != 1:
        raise ToolkitError(
            f"{path} holds several sets of weights.\n"
            f"Choose one with --weights-key: {', '.join(map(repr, names))}."
        )
    raw = next(name for name in names if name != averaged[0])
    warnings.warn(
        f"{path} holds raw and averaged (EMA) weights. The averaged ones, {averaged[0]!r}, are "
        f"used; for the others give --weights-key {raw!r}.",
        ToolkitWarning,
        stacklevel=2,
    )
    return averaged[0]


def _holds_all(average: Tensors, raw: Tensors) -> bool:
    """An average of the parameters alone, or of some loss, is not a set of weights."""
    shapes = [tensor.shape for tensor in average.values()]
    return all(t.shape in shapes for name, t in raw.items() if t.ndim and not SPARE.fullmatch(name))


def _note_unread(parts: dict[Any, Any], raw: str, path: Path) -> None:
    for name, part in parts.items():
        if AVERAGED.search(str(name)) and isinstance(part, dict | list) and part:
            warnings.warn(
                f"The raw weights of {path}, {raw!r}, are used. {name!r} may be their average "
                "(EMA), but is not a state dict. To use it, copy it into the model and save that.",
                ToolkitWarning,
                stacklevel=2,
            )


def _state_dict(part: Any, depth: int = 0) -> Tensors:
    """`part` as one, if it is one, wraps one, or stands in for a module."""
    if isinstance(part, StandIn) and isinstance(part.state, dict) and depth < 16:
        own = part.state.get("_parameters", {}) | part.state.get("_buffers", {})
        passing = part.state.get("_non_persistent_buffers_set", ())
        tensors = {n: t for n, t in own.items() if isinstance(t, Tensor) and n not in passing}
        for name, child in part.state.get("_modules", {}).items():
            tensors |= {f"{name}.{n}": t for n, t in _state_dict(child, depth + 1).items()}
        return tensors
    if not isinstance(part, dict):
        return {}
    if all(isinstance(name, str) and isinstance(value, Tensor) for name, value in part.items()):
        return part
    inner = (part[name] for name in (*WRAPPER_KEYS, "module") if name in part and depth == 0)
    return _state_dict(next(inner, None), depth + 1)
