"""A run's folder: the state to resume from, the curves, and in the end the model."""

import os
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from toolkit.errors import ToolkitError, first_line
from toolkit.networks.contract import Contract
from toolkit.networks.loading import checkpoint
from toolkit.train.recipe import HU_RANGE, Recipe

CHECKPOINT, RECORD, STATE, CURVES = "model.safetensors", "run.json", "state.pt", "tensorboard"
SCRATCH = (CURVES, RECORD, f".{STATE}", f".{CHECKPOINT}")
"""What a run may have written before there is anything to resume."""
VERSION = 1
# Runs that were stopped when this was the default go on with today's.
EARLIER_HU_RANGE = (-1024, 3071)


class Record(msgspec.Struct, kw_only=True):
    """`run.json`. See docs/formats.md."""

    version: int = VERSION
    recipe: Recipe
    slices: int
    data_sha256: str
    torch: str
    processes: int
    step: int = 0
    seconds: float = 0
    loss: list[float] = []
    validation_psnr_db: dict[int, float] = {}


def load_state(folder: Path, fresh: Record) -> tuple[Record, dict[str, Any]] | None:
    """What an unfinished run of the same recipe and data had reached, if `folder` is one."""
    if not (folder / STATE).is_file():
        return None
    try:
        state = torch.load(folder / STATE, "cpu", weights_only=True)
        record = msgspec.json.decode(state["record"], type=Record)
    except Exception as error:  # torch raises many kinds.
        raise ToolkitError(
            f"{folder / STATE} is damaged: {first_line(error)}.\nTrain into a new folder."
        ) from error
    now = msgspec.json.decode(msgspec.json.encode(fresh), type=Record).recipe
    if (record.recipe.range, now.range) == (EARLIER_HU_RANGE, HU_RANGE):
        record.recipe = replace(record.recipe, range=HU_RANGE)
    keys = Recipe.__struct_fields__
    other = [f"`{key}`" for key in keys if getattr(record.recipe, key) != getattr(now, key)]
    other += ["data"] if record.data_sha256 != fresh.data_sha256 else []
    other += ["number of processes"] if record.processes != fresh.processes else []
    if other:
        raise ToolkitError(
            f"{folder} holds an unfinished run with another {', '.join(other)}.\n"
            "Restore that to resume it, or train into a new folder."
        )
    return record, state


def save_state(folder: Path, record: Record, state: dict[str, Any]) -> None:
    draft = folder / f".{STATE}"
    with draft.open("wb") as file:
        torch.save(state | {"record": msgspec.json.encode(record).decode()}, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(folder / STATE)


def finish(folder: Path, record: Record, model: Contract) -> None:
    """The state goes last, so that a kill on the way still resumes."""
    record.seconds = round(record.seconds)
    (folder / RECORD).write_bytes(msgspec.json.format(msgspec.json.encode(record)))
    checkpoint.save(model.network, model.spec, folder / f".{CHECKPOINT}")
    (folder / f".{CHECKPOINT}").replace(folder / CHECKPOINT)
    (folder / STATE).unlink()
