import inspect

import numpy as np
import pytest

import toolkit
from helpers import TINY
from toolkit import ToolkitError, networks
from toolkit.bench import catalogue
from toolkit.bench.catalogue import Dataset, Row, Suite
from toolkit.bench.papers import reproduce, trials
from toolkit.bench.results import Figures, Score
from toolkit.bench.tables import tables_of
from toolkit.models import resolve
from toolkit.quality.metrics import score
from toolkit.simulation.scenes import phantom
from toolkit.train.recipe import read_recipe

SHORT = {"steps": 2, "batch": 2, "patch": 32}
SMALL = {"widths": [4, 8], "channels": 1}
ABOUT = {"title": "Title", "source": "a paper"}
INPUT = Row(label="Noisy input")
OURS = [
    Suite(
        name="timed",
        hardware="Old GPU",
        rows=[
            Row(label=f"Side {side}", network="cnn10", res=side, published={"latency_ms": side})
            for side in (32, 48, 32)
        ],
        **ABOUT,
    ),
    Suite(
        name="scored",
        datasets=[Dataset("head", (0, 80), dose=0.25), Dataset("body", (-300, 300), crop=32)],
        rows=[
            INPUT,
            Row(
                label="Net",
                recipe="papers/waveletdfds-chest",
                arguments=TINY,
                scores={"body": [(30, 0.8, 0.03)]},
            ),
        ],
        **ABOUT,
    ),
    Suite(
        name="tuned",
        datasets=[Dataset("body", (-300, 300), dose=0.25)],
        joint=True,
        pretrain=["xray"],
        rows=[INPUT, Row(label="Net", recipe="papers/dwr", arguments=SMALL)],
        **ABOUT,
    ),
]


@pytest.fixture
def small_suites(monkeypatch):
    monkeypatch.setattr(catalogue, "all_suites", lambda: OURS)


@pytest.fixture
def datasets(tmp_path):
    for seed, place in enumerate(("body/train/A", "body/test/B", "body/test/C", "xray/train/D")):
        full = phantom((seed + 1, 1, 48, 48), seed)[:, 0].clip(-1024, 1500)
        low = full + np.random.default_rng(seed).normal(0, 10 * (seed + 1), full.shape)
        (tmp_path / "data" / place).parent.mkdir(parents=True, exist_ok=True)
        arrays = {"full": (full + 1024) / 2524} if "xray" in place else {"low": low, "full": full}
        np.savez(tmp_path / "data" / place, **arrays)
    return {"data": tmp_path / "data", "work": tmp_path / "runs", "changes": SHORT}


@pytest.mark.parametrize("suite", catalogue.all_suites(), ids=lambda suite: suite.name)
def test_every_row_of_every_suite_can_be_made(suite):
    for row in suite.rows:
        network = read_recipe(row.recipe).network if row.recipe else row.network
        if network in networks.NETWORKS:
            inspect.signature(networks.constructor(network)).bind(**row.arguments)
        assert network or row is suite.rows[0]
        assert bool(row.published) != bool(suite.datasets)
        assert row.scores.keys() in (set(), {dataset.name for dataset in suite.datasets})
        assert all(len(each) == (len(suite.sigmas) or 1) for each in row.scores.values())


def test_the_means_equal_those_that_the_paper_prints():
    (suite,) = catalogue.choose("dwr-2")
    table = {(s.dataset, s.sigma, s.label): s for s in trials.with_means(suite, [])}
    printed = {("ct", None): 39.87, ("all", 25): 39.77, ("all", None): 39.50}
    for (dataset, sigma), psnr_db in printed.items():
        found = table[dataset, sigma, "DWR + attention"]
        assert found.published.psnr_db == pytest.approx(psnr_db, abs=0.01) and found.here is None


def test_there_is_no_mean_over_datasets_unless_all_were_scored():
    (suite,) = catalogue.choose("dwr-3")
    scores = [
        Score(label="DWR + attention", dataset=dataset.name, here=Figures(30 + i, 0.9))
        for i, dataset in enumerate(suite.datasets)
    ]
    assert trials.with_means(suite, scores)[-1].here.psnr_db == 31.5
    assert trials.with_means(suite, scores[:-1])[-1].here is None


def test_a_stopped_suite_resumes_and_a_finished_one_measures_anew(small_suites, monkeypatch):
    timed, real = [], reproduce.benchmark

    def benchmark(network, *, res, **options):
        timed.append(res)
        if timed in ([32, 48], [32, 48, 48, 32]):
            raise KeyboardInterrupt
        return real(network, res=res, **options)

    monkeypatch.setattr(reproduce, "benchmark", benchmark)
    options = {"runs": 1, "runtime": "torch", "device": "cpu"}
    with pytest.raises(KeyboardInterrupt):
        toolkit.run_suites("timed", **options)
    result = toolkit.run_suites("timed", **options)
    assert (timed, result.resumed) == ([32, 48, 48], 1)
    models = result.suites[0].models
    assert [(m.size[0], m.published.latency_ms) for m in models] == [(32, 32), (48, 48), (32, 32)]
    assert "an earlier run that stopped or failed: 1." in tables_of(result)[-1].notes[-1]
    with pytest.raises(KeyboardInterrupt):
        toolkit.run_suites("timed", **options)


def test_a_quality_suite_trains_scores_and_keeps_its_runs(small_suites, datasets, tmp_path):
    result = toolkit.run_suites("scored", runtime="torch", json=tmp_path / "r.json", **datasets)
    assert toolkit.read_results(tmp_path / "r.json") == result
    _, no_head, noisy, trained = result.suites[0].scores
    assert (no_head.status, no_head.here) == ("not run", None)
    (model,) = datasets["work"].glob("*/model.safetensors")
    assert resolve(model).spec.normalize == (-300, 300)
    files = [np.load(file) for file in (datasets["data"] / "body/test").iterdir()]
    low, full = (np.concatenate([f[key] for f in files])[:, 8:40, 8:40] for key in ("low", "full"))
    with toolkit.load(model, runtime="torch") as denoise:
        for found, images in ((noisy, low), (trained, denoise(low))):
            expected = [score(a, b, (-300, 300)).psnr_db for a, b in zip(images, full, strict=True)]
            assert (found.slices, found.here.psnr_db) == (5, pytest.approx(np.mean(expected)))
    assert trained.published == Figures(30, 0.8, 0.03) and trained.latency_ms > 0
    assert any("not comparable" in note for note in tables_of(result)[-1].notes)
    written = model.stat().st_mtime_ns
    again = toolkit.run_suites("scored", runtime="torch", **datasets)
    assert again.suites[0].scores[-1].here == trained.here and model.stat().st_mtime_ns == written


def test_fine_tuning_starts_from_the_model_of_gaussian_noise(small_suites, datasets):
    assert not toolkit.run_suites("tuned", runtime="torch", **datasets).failed
    specs = [resolve(file).spec for file in datasets["work"].glob("*/model.safetensors")]
    (start,) = (resolve(file).spec for file in datasets["work"].glob("*.safetensors"))
    assert {(spec.unit, spec.weights_sha256 == start.weights_sha256) for spec in specs} == {
        (None, True),
        ("HU", False),
    }


def test_a_row_that_fails_is_listed_and_fails_the_suite(small_suites, datasets):
    result = toolkit.run_suites("scored", **datasets | {"changes": SHORT | {"learning_rate": 1e30}})
    assert result.failed and "The loss became" in result.suites[0].scores[-1].reason


def test_a_blank_test_slice_does_not_make_the_mean_infinite(small_suites, datasets):
    air = np.full((1, 48, 48), -1000)
    np.savez(datasets["data"] / "body/test/E", low=air, full=air)
    result = toolkit.run_suites("scored", runtime="torch", **datasets)
    assert result.failed and "infinite PSNR" in result.suites[0].scores[-1].reason


def test_faults_show_before_any_training(small_suites, datasets):
    for options, message in (
        ({"data": None}, "needs --data"),
        ({"changes": {"step": 2}}, "Did you mean `steps`"),
        ({"changes": {"patch": 30}}, "cannot train on patches of 30"),
    ):
        with pytest.raises(ToolkitError, match=message):
            toolkit.run_suites("scored", **datasets | options)
    (datasets["data"] / "body/test/E.npz").hardlink_to(datasets["data"] / "body/train/A.npz")
    with pytest.raises(ToolkitError, match="are one patient"):
        toolkit.run_suites("scored", **datasets)
    with pytest.raises(ToolkitError, match="Choose from: timed, scored, tuned, speed, quality"):
        toolkit.run_suites("table-1")
    assert not datasets["work"].exists()
