import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import pywt
import torch
from PIL import Image
from skimage.metrics import structural_similarity

import toolkit
from toolkit import ToolkitError
from toolkit.models import SHIPPED, resolve
from toolkit.networks import NETWORKS
from toolkit.simulation.scenes import phantom
from toolkit.train.losses import Loss
from toolkit.train.optimizer import Updater
from toolkit.train.patches import POOL_SLICES, PatchSampler
from toolkit.train.recipe import Recipe, read_recipe
from toolkit.train.setup import starting_model

RECIPE = """
network = "waveletdfds"
steps = {steps}
patch = 32
learning_rate = 5e-3
exclude = ["held_out"]
{extra}
arguments = {{ nc = 1, nt = 1, width = 12, heads = 2 }}
"""


@pytest.fixture
def pairs(tmp_path):
    folder = tmp_path / "pairs"
    folder.mkdir()
    full = np.linspace(-100, 100, 64) * np.ones((4, 64, 1))
    np.savez(folder / "a.npz", full=full, low=np.random.default_rng(0).normal(full, 40))
    (folder / "held_out.npz").write_text("Training fails if it opens this file.")
    return folder


def train(pairs, name, steps=3, extra="", encoding="utf-8", **options):
    recipe = pairs.with_name("recipe.toml")
    recipe.write_text(RECIPE.format(steps=steps, extra=extra), encoding, newline="\r\n")
    return toolkit.train_model(recipe, pairs, pairs.with_name(name), **options)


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
        ("bacth = 3", "unknown field `bacth`.\nDid you mean `batch`"),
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


def test_augmentation_keeps_low_and_full_aligned():
    image = phantom((1, 1, 64, 64))[0, 0]
    recipe = Recipe(network="", steps=1, batch=32, patch=16, gain_share=0.5, shift_share=0.5)
    low, full = PatchSampler(lambda rng: np.stack([image, image]), recipe).batch(0)
    assert low.shape == (32, 1, 16, 16) and (low == full).all()


def test_the_pool_is_bounded_and_renewed():
    drawn = []

    def draw(rng):
        drawn.append(rng.random())
        return np.zeros((2, 16, 16), np.float32)

    sampler = PatchSampler(draw, Recipe(network="", steps=1, patch=16, patches_per_slice=4))
    for step in range(200):
        sampler.batch(step)
    assert len(sampler.pool) <= POOL_SLICES and 350 < len(set(drawn)) == len(drawn) < 550


@pytest.mark.parametrize("domain", ["wavelet", "image"])
def test_the_loss_is_l1_plus_ssim(domain):
    a, b = np.random.default_rng(0).random((2, 32, 48), np.float32)
    compared = (pywt.dwt2(x, "haar")[0] / 2 if domain == "wavelet" else x for x in (a, b))
    ssim = structural_similarity(*compared, data_range=1)
    loss = Loss("l1", 0.05, domain)(*(torch.from_numpy(x)[None, None] for x in (a, b)))
    assert loss.item() == pytest.approx(np.abs(a - b).mean() + 0.05 * (1 - ssim), rel=1e-5)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"schedule": "steps", "milestones": (3,), "cut": 0.5}, [1, 1, 1, 0.5, 0.5, 0.5, 0.5, 0.5]),
        ({"schedule": "plateau", "patience": 2}, [1, 1, 1, 1, 1, 1, 0.1, 0.1]),
        ({}, [min(1, (step + 1) / 3) * np.cos(np.pi / 2 * step / 60) ** 2 for step in range(8)]),
    ],
)
def test_the_rate_follows_its_schedule_across_a_resume(keys, expected):
    network, recipe = torch.nn.Linear(1, 1), Recipe(network="", steps=60, learning_rate=1, **keys)
    updater, rates = Updater(network, recipe), []
    for step, loss in enumerate([5, 4, 4, 3, 3, 3, 2, 2]):
        rates.append(updater.rate)
        updater.step(network(torch.ones(1)).sum(), step)
        updater.observe(loss)
        state, updater = updater.state_dict(), Updater(network, recipe)
        updater.load_state_dict(state, step + 1)
    assert rates == pytest.approx(expected)


RICH = """
check_every = 4
average = 0.9
optimizer = "muon"
schedule = "plateau"
patience = 1
simulated_share = 0.5
drawn_share = 0.2
smoothed_share = 0.3
patches_per_slice = 2
validation = ["b"]
"""


def weights(checkpoint):
    return resolve(checkpoint).spec.weights_sha256


@pytest.fixture
def two_patients(pairs):
    full = np.linspace(100, -100, 64) * np.ones((2, 64, 1))
    np.savez(pairs / "b.npz", full=full, low=np.random.default_rng(1).normal(full, 40))
    return pairs


def test_a_killed_and_resumed_run_equals_an_unbroken_one(two_patients):
    pairs = two_patients
    unbroken, broken = train(pairs, "unbroken", 14, RICH), pairs.with_name("broken")
    script = (
        "import os, sys, toolkit\n"
        "kill = lambda what, done, total: done == 10 and os.kill(os.getpid(), 9)\n"
        "toolkit.train_model(*sys.argv[1:], progress=kill)"
    )
    command = [sys.executable, "-c", script, pairs.with_name("recipe.toml"), pairs, broken]
    assert subprocess.run(command, check=False).returncode == -9
    assert not (broken / "model.safetensors").exists()
    with pytest.raises(ToolkitError, match="unfinished run with another `steps`"):
        train(pairs, "broken", 15, RICH)
    steps = []
    resumed = train(
        pairs, "broken", 14, RICH, progress=lambda what, done, total: steps.append(done)
    )
    assert steps[0] == 9 and weights(resumed) == weights(unbroken)
    a, b = (json.loads(path.with_name("run.json").read_text()) for path in (unbroken, resumed))
    assert a | {"seconds": 0} == b | {"seconds": 0} and len(a["validation_psnr_db"]) == 4
    events = b"".join(path.read_bytes() for path in (broken / "tensorboard").iterdir())
    assert b"validation_psnr_db" in events and b"PNG" in events
    with pytest.raises(ToolkitError, match="already exists"):
        train(pairs, "broken", 14, RICH)
    assert resumed.exists()


def test_two_processes_train_as_one_does(two_patients):
    pairs = two_patients
    alone = train(pairs, "alone", 6, "check_every = 4\nvalidation = ['b']")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", "toolkit", "train"]
    command += [pairs.with_name("recipe.toml"), "--data", pairs, "-o", pairs.with_name("together")]
    local = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=local, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    together = pairs.with_name("together") / "model.safetensors"
    a, b = (json.loads(path.with_name("run.json").read_text()) for path in (alone, together))
    assert b["processes"] == 2 and b["loss"] == pytest.approx(a["loss"], rel=1e-4)
    assert b["validation_psnr_db"] == pytest.approx(a["validation_psnr_db"], abs=0.005)


def test_fine_tuning_starts_from_a_model_and_a_student_follows_its_teacher(pairs):
    first = train(pairs, "first", 150)
    tuned = train(pairs, "tuned", 20, f"init = '{first}'")
    a, b = (
        toolkit.evaluate(m, pairs / "a.npz", runtime="torch")[1].gain_db for m in (first, tuned)
    )
    assert b.mean > a.mean / 2 > 1
    with pytest.raises(ToolkitError, match="another `normalize`"):
        train(pairs, "other", 1, f"init = '{first}'\nnormalize = [0, 100]")
    # These pairs alone would teach it to change nothing.
    noisy = np.load(pairs / "a.npz")["low"]
    np.savez(pairs / "a.npz", low=noisy, full=noisy)
    student = train(pairs, "student", 150, f"teacher = '{first}'")
    taught, learnt = (toolkit.load(m, runtime="torch")(noisy) for m in (first, student))
    assert (learnt - taught).std() < 0.7 * (noisy - taught).std()


def test_clean_pictures_alone_train_a_model_without_a_unit(tmp_path):
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures/held_out.png").touch()
    Image.fromarray(np.tile(np.arange(64, 192, 2, np.uint8), (64, 1))).save(
        tmp_path / "pictures/a.png"
    )
    checkpoint = train(tmp_path / "pictures", "run", 200, "unit = 'none'\nsigma = [20, 30]")
    rows = toolkit.evaluate(checkpoint, tmp_path / "pictures/a.png", sigma=25, runtime="torch")
    assert resolve(checkpoint).spec.unit is None and rows[1].gain_db.mean > 3


RECIPES = Path(__file__).parents[2] / "train"


def test_every_network_has_a_recipe():
    assert {read_recipe(path).network for path in RECIPES.rglob("*.toml")} == set(NETWORKS)


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*/*.toml")), ids=lambda path: path.stem)
def test_a_published_recipe_takes_a_step(path):
    recipe = read_recipe(path)
    if "transct" in recipe.network or (recipe.network == "waveletdfds" and "head" not in path.stem):
        with torch.device("meta"):
            assert starting_model(recipe).spec.range == recipe.range
        return
    model = starting_model(recipe)
    before = [each.clone() for each in model.parameters()]
    low, full = torch.rand(2, 2, model.spec.channels, 32, 32)
    loss = Loss(recipe.loss, recipe.ssim_weight, recipe.ssim_on)(model.network(low), full)
    Updater(model.network, recipe).step(loss, 0)
    assert all(each.isfinite().all() for each in model.parameters())
    assert any((a != b).any() for a, b in zip(before, model.parameters(), strict=True))


def test_a_name_gives_our_recipe_unless_it_is_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ours = read_recipe("comparison/qae", {"steps": 7})
    assert (ours.network, ours.steps, ours.batch) == ("qae", 7, 50)
    Path("general").write_text('network = "cae"\nsteps = 1')
    assert read_recipe("general").network == "cae"


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_model_matches_its_recipe(name):
    spec = resolve(name).spec
    recipe = read_recipe(RECIPES / f"{name}{'-finish' if spec.unit else ''}.toml")
    assert "L192" in recipe.exclude or recipe.unit == "none"
    assert (recipe.arguments, recipe.range) == (spec.arguments, spec.range)
