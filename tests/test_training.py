import json
from pathlib import Path

import numpy as np
import pytest
import pywt
import torch
from skimage.metrics import structural_similarity

import toolkit
from toolkit import ToolkitError
from toolkit.images.pairs import read_pairs
from toolkit.images.phantom import phantom
from toolkit.models import resolve
from toolkit.train.losses import DualDomainLoss
from toolkit.train.patches import PatchSampler
from toolkit.train.recipe import Recipe, read_recipe

RECIPE = """
network = "waveletdfds"
steps = {steps}
patch = 32
learning_rate = 5e-3
exclude = ["held_out"]
{extra}
arguments = {{ nc = 1, nt = 1, width = 8, heads = 2 }}
"""


@pytest.fixture
def pairs(tmp_path):
    folder = tmp_path / "pairs"
    folder.mkdir()
    full = np.linspace(-100, 100, 64) * np.ones((4, 64, 1))
    np.savez(folder / "a.npz", full=full, low=np.random.default_rng(0).normal(full, 40))
    (folder / "held_out.npz").write_text("Training fails if it opens this file.")
    return folder


def train(pairs, name, steps=3, extra="", encoding="utf-8"):
    recipe = pairs.with_name("recipe.toml")
    recipe.write_text(RECIPE.format(steps=steps, extra=extra), encoding, newline="\r\n")
    return toolkit.train_model(recipe, pairs, pairs.with_name(name))


def test_training_gives_a_checkpoint_that_denoises(pairs):
    checkpoint = train(pairs, "run", steps=150)
    before, after = toolkit.evaluate(checkpoint, pairs / "a.npz", runtime="torch")
    assert after.scores.psnr_db > before.scores.psnr_db + 3
    record = json.loads(checkpoint.with_name("run.json").read_text())
    assert (record["slices"], record["recipe"]["steps"]) == (4, 150)


def test_a_seed_decides_the_weights_however_the_recipe_was_saved(pairs):
    runs = (
        train(pairs, "a"),
        train(pairs, "b", encoding="utf-8-sig"),
        train(pairs, "c", extra="seed=1"),
    )
    a, b, c = (resolve(run).spec.weights_sha256 for run in runs)
    assert a == b != c


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("bacth = 3", "unknown field `bacth`"),
        ("batch = 0", "batch"),
        ("range = [5, 1]", "LO below HI"),
        ("batch = ", "not a valid recipe"),
        ("normalize = [0, 1e-36]", "loss became"),
    ],
)
def test_a_bad_recipe_is_named_and_leaves_no_run(pairs, extra, message):
    with pytest.raises(ToolkitError, match=message):
        train(pairs, "run", extra=extra)
    assert sorted(path.name for path in pairs.parent.iterdir()) == ["pairs", "recipe.toml"]


def test_bad_pairs_are_named(tmp_path):
    path, good = tmp_path / "p.npz", np.zeros((1, 32, 32))
    for arrays, message in [
        ({"low": good}, "not a pair file"),
        ({"low": good, "full": good[:, 1:]}, r"full \(1, 31, 32\)"),
        ({"low": good, "full": good + np.nan}, "NaN"),
    ]:
        np.savez(path, **arrays)
        with pytest.raises(ToolkitError, match=message):
            read_pairs(path)


def test_augmentation_keeps_low_and_full_aligned(tmp_path):
    images = phantom((2, 1, 64, 64))[:, 0]
    np.savez(tmp_path / "p.npz", low=images, full=images)
    recipe = Recipe(network="", steps=1, batch=32, patch=16, gain_share=0.5, shift_share=0.5)
    low, full = PatchSampler(read_pairs(tmp_path), recipe).batch()
    assert low.shape == (32, 1, 16, 16) and (low == full).all()


def test_the_loss_is_l1_plus_ssim_on_the_ll_band():
    a, b = np.random.default_rng(0).random((2, 32, 48), np.float32)
    ssim = structural_similarity(*(pywt.dwt2(x, "haar")[0] / 2 for x in (a, b)), data_range=1)
    loss = DualDomainLoss(0.05)(*(torch.from_numpy(x)[None, None] for x in (a, b)))
    assert loss.item() == pytest.approx(np.abs(a - b).mean() + 0.05 * (1 - ssim), rel=1e-5)


def test_the_shipped_recipe_describes_the_shipped_model_and_excludes_the_test_patient():
    recipe = read_recipe(Path(__file__).parents[1] / "train/ct-dfds.toml")
    spec = resolve("ct-dfds").spec
    assert "L192" in recipe.exclude
    assert (recipe.arguments, recipe.range) == (spec.arguments, spec.range)
