import json
import os

import pytest
import safetensors.torch
import torch

import toolkit
import user_models as classes
from helpers import save_checkpoint, tiny_network
from toolkit import ToolkitError
from toolkit.models import WEIGHTS, resolve
from toolkit.spec import METADATA_KEY, Spec

RANGE = (-1024, 3072)


def test_shipped_models_have_cards_and_fit_in_8_mb():
    shipped = toolkit.list_models()
    assert toolkit.DEFAULT_MODEL in [model.name for model in shipped]
    for model in shipped:
        assert model.spec.weights_sha256 in model.card.read_text("utf-8")
    assert sum(path.stat().st_size for path in WEIGHTS.iterdir()) <= 8e6


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "_orig_mod.module."])
@pytest.mark.parametrize("wrapper", [None, "state_dict"])
def test_foreign_weights_load_with_the_usual_prefixes(tmp_path, user_models, prefix, wrapper):
    state = classes.Conv().state_dict()
    saved = {prefix + name: tensor for name, tensor in state.items()}
    torch.save({wrapper: saved, "epoch": 3} if wrapper else saved, tmp_path / "w.pth")
    model = resolve(f"{user_models}:Conv", {"weights": tmp_path / "w.pth", "range": RANGE})
    torch.testing.assert_close(model.module.network.state_dict(), state)
    assert model.spec.network == "user_models.py:Conv"


def test_a_missing_extra_or_misshapen_tensor_is_named(tmp_path, user_models):
    torch.save({"conv.weight": torch.zeros(2), "other": torch.zeros(1)}, tmp_path / "w.pth")
    with pytest.raises(ToolkitError) as error:
        resolve(f"{user_models}:Conv", {"weights": tmp_path / "w.pth", "range": RANGE})
    for fact in ("missing: conv.bias", "unexpected: other", "conv.weight is [2], not [1, 1, 3, 3]"):
        assert fact in str(error.value)


def test_pickled_code_is_never_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"w": MakesFolder()}, tmp_path / "w.pth")
    with pytest.raises(ToolkitError, match="more than tensors"):
        resolve("waveletdfds", {"weights": tmp_path / "w.pth", "range": RANGE})
    assert not (tmp_path / "ran").exists()


def test_one_flipped_bit_in_a_checkpoint_is_noticed(tmp_path):
    path = save_checkpoint(tmp_path / "m.safetensors", tiny_network())
    content = bytearray(path.read_bytes())
    content[-4] ^= 1
    path.write_bytes(content)
    with pytest.raises(ToolkitError, match="corrupt"):
        toolkit.load(path)


def test_our_checkpoint_brings_its_own_arguments_and_range(tiny):
    assert resolve("waveletdfds", {"weights": tiny}).spec == resolve(tiny).spec


def test_what_would_have_to_be_guessed_or_ignored_is_refused(tmp_path, user_models, tiny):
    foreign = tmp_path / "w.safetensors"
    safetensors.torch.save_file(classes.Conv().state_dict(), foreign)
    for (model, *values), message in [
        (("ct-dfd",), r"not a model.\n.*\(ct-dfds"),
        (("waveletdfds",), "Add --weights"),
        ((f"{user_models}:Conv", None, RANGE), "Add --weights"),
        ((f"{user_models}:Conv", foreign), "Add --range"),
        ((f"{user_models}:Conv", foreign, (5, 5)), "LO < HI"),
        ((f"{user_models}:Nope",), "no attribute 'Nope'"),
        ((foreign,), "no toolkit Spec"),
        ((tiny, None, RANGE), "own weights and range"),
        (("absent.onnx",), "no file absent.onnx"),
    ]:
        with pytest.raises(ToolkitError, match=message):
            resolve(model, dict(zip(("weights", "range"), values, strict=False)))


def test_a_spec_from_a_newer_release_or_with_a_wrong_field_is_refused(tiny):
    fields = json.loads(resolve(tiny).spec.to_json())
    for change, message in [({"version": 99}, "Upgrade"), ({"range": [1, 0]}, "LO < HI")]:
        with pytest.raises(ToolkitError, match=message):
            Spec.from_json(json.dumps(fields | change), "x")


def test_a_checkpoints_header_cannot_name_code_to_run(tmp_path, user_models):
    spec = Spec(network=f"{user_models}:Identity", range=RANGE, normalize=RANGE)
    safetensors.torch.save_file({}, tmp_path / "m.safetensors", {METADATA_KEY: spec.to_json()})
    with pytest.raises(ToolkitError, match="no network"):
        toolkit.load(tmp_path / "m.safetensors")
