"""Training and test data in the layouts that users have."""

import nibabel
import numpy as np
import pytest
from PIL import Image

import toolkit
from helpers import cli, write_ct
from toolkit import ToolkitError, UnavailableError
from toolkit.api.evaluate import over_patients
from toolkit.datasets.discovery import find_cases
from toolkit.simulation.scenes import BODY, draw
from toolkit.train.recipe import Recipe
from toolkit.train.setup import split


def patient(seed):
    rng = np.random.default_rng(seed)
    full = np.array([draw(48, 48, 40, BODY, rng) for _ in range(3)]).round()
    return (full + rng.normal(0, 20, full.shape)).astype(np.int16), full.astype(np.int16)


def write_series(folder, images, *, start=0, backwards=False, **elements):
    series = f"1.{abs(hash(folder)) % 10**9 + 1}"
    for z, image in enumerate(images):
        number = 9 - z if backwards else z
        place = {"SeriesInstanceUID": series, "InstanceNumber": number}
        write_ct(folder / f"{number}.IMA", image, start + z, **place, **elements)


def assert_holds(case, low, full):
    samples = [case.read(i) for i in range(case.count)]
    assert case.paired and np.array_equal(
        [[s.low, s.full] for s in samples], np.stack([low, full], 1)
    )


@pytest.mark.parametrize(
    ("low", "full", "described"),
    [
        ("{}/quarter_3mm", "{}/full_3mm", False),
        ("3mm B30/QD_3mm/{}", "3mm B30/FD_3mm/{}", False),
        (
            "{}/study/1.000000-Low Dose Images-39882",
            "{}/study/1.000000-Full Dose Images-63186",
            True,
        ),
        ("{}/1.3.6.1", "{}/1.3.6.2", True),
    ],
)
def test_mayo_and_tcia_layouts_pair_by_position(tmp_path, low, full, described):
    for seed, name in enumerate(["L067", "L096"]):
        words = [
            {"SeriesDescription": f"{w} Dose Images"} if described else {} for w in ("Low", "Full")
        ]
        write_series(tmp_path / low.format(name), patient(seed)[0], backwards=True, **words[0])
        write_series(tmp_path / full.format(name), patient(seed)[1], **words[1])
    cases = find_cases(tmp_path, "HU")
    assert len(cases) == 2
    for seed, case in enumerate(cases):
        assert_holds(case, *patient(seed))


def test_two_folders_of_nifti_or_pictures_pair_by_name(tmp_path):
    for side, folder in enumerate(["a", "b"]):
        for kind in "nifti", "png":
            (tmp_path / kind / folder).mkdir(parents=True)
        for seed in 0, 1:
            images = patient(seed)[side]
            nibabel.Nifti1Image(images.T, np.eye(4)).to_filename(
                tmp_path / f"nifti/{folder}/{seed}.nii.gz"
            )
            Image.fromarray((images[0] // 32 + 60).astype("u1")).save(
                tmp_path / f"png/{folder}/{seed}.png"
            )
    assert_holds(find_cases([tmp_path / "nifti/a", tmp_path / "nifti/b"], "HU")[1], *patient(1))
    sample = find_cases([tmp_path / "png/a", tmp_path / "png/b"], None)[1].read(0)
    assert np.allclose(sample.low * 255, patient(1)[0][0] // 32 + 60)
    assert not any(case.paired for case in find_cases(tmp_path / "png/b", None))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda low: np.roll(low, 1, 2), "not aligned"),
        (lambda low: low[:, ::-1], "not aligned"),
        (lambda low: np.roll(low, -1, 0), "not aligned"),
        (lambda low: low + 1024, "differ by more than noise"),
        (lambda low: patient(5)[0], "not aligned"),
        (lambda low: low[:, 1:], r"has low \(3, 47, 48\)"),
        (lambda low: low + np.nan, "NaN"),
    ],
)
def test_pairs_that_do_not_match_are_refused(tmp_path, spoil, words):
    low, full = patient(0)
    np.savez(tmp_path / "p.npz", low=spoil(low), full=full)
    with pytest.raises(ToolkitError, match=words):
        find_cases(tmp_path, "HU")


def test_series_at_other_positions_and_files_that_are_not_pairs_are_refused(tmp_path):
    write_series(tmp_path / "p/low", patient(0)[0], start=0.5)
    write_series(tmp_path / "p/full", patient(0)[1])
    with pytest.raises(ToolkitError, match="p/low is noisy data, and has no clean partners"):
        find_cases(tmp_path, "HU")
    np.savez(tmp_path / "q.npz", low=patient(0)[0])
    with pytest.raises(ToolkitError, match="not a pair file"):
        find_cases(tmp_path / "q.npz", "HU")


@pytest.mark.parametrize("tie", ["id", "pixels", "mayo"])
def test_a_patient_on_both_sides_of_the_split_is_refused(tmp_path, tie):
    names = ["x/L096_a", "y/L096_b"] if tie == "mayo" else ["x", "y"]
    for seed, name in enumerate(names):
        who = "P1" if tie == "id" else "Anonymous"
        write_series(tmp_path / name, patient(0 if tie == "pixels" else seed)[1], PatientID=who)
    write_series(tmp_path / "z", patient(9)[1], PatientID="Anonymous")
    with pytest.raises(ToolkitError, match="they are one patient"):
        split(tmp_path, Recipe(network="", steps=1, validation=("y",)))
    training, validation = split(tmp_path, Recipe(network="", steps=1, validation=("z",)))
    assert (len(training), [case.name for case in validation]) == (2, ["z"])


def test_the_real_mayo_files_equal_the_npz_pairs(data):
    (files,), (archive,) = (
        find_cases(data / p, "HU") for p in ("ct_pairs_dicom", "ct_pairs/L143.npz")
    )
    known = {archive.read(i).low.tobytes(): archive.read(i).full for i in range(7)}
    for sample in map(files.read, range(7)):
        assert np.array_equal(known[sample.low.tobytes()], sample.full)


@pytest.fixture
def three_patients(tmp_path):
    for seed in range(3):
        np.savez(tmp_path / f"p{seed}.npz", low=patient(seed)[0], full=patient(seed)[1])
    return tmp_path


def test_eval_gives_paired_intervals_per_patient_and_over_all(three_patients, user_models):
    models = [f"{user_models}:{name}" for name in ("Identity", "Brighter")]
    rows = toolkit.evaluate(models, three_patients, range=(-1024, 3071), runtime="torch")
    same, brighter = rows[3], rows[6]
    assert (same.gain_db.mean, same.gain_db.margin) == (0, 0)
    assert brighter.lead_db == brighter.gain_db and brighter.gain_db.mean < -3
    gains = [row.gain_db.mean for row in rows[6:]]
    overall = over_patients(rows)[2]
    assert (overall.slices, overall.gain_db.mean) == (9, pytest.approx(np.mean(gains)))
    # Student's t for two degrees of freedom.
    assert overall.gain_db.margin == pytest.approx(4.3027 * np.std(gains, ddof=1) / 3**0.5, 1e-4)


def test_eval_simulates_noise_on_clean_images(tmp_path, user_models):
    for name in "ab":
        Image.fromarray(np.full((100, 100), 128, np.uint8)).save(tmp_path / f"{name}.png")
    options = [f"{user_models}:Blur", "--range", "0", "1", "--runtime", "torch", "--data", tmp_path]
    assert "--sigma 25" in cli("eval", *options).stderr
    lines = [line.split() for line in cli("eval", *options, "--sigma", "25.5").stdout.splitlines()]
    noisy, blurred = (float(line[3]) for line in lines if line[:1] == ["(all)"])
    assert noisy == pytest.approx(20, abs=0.2) and blurred > 30


def test_lpips_gets_pictures_of_the_window_and_names_missing_weights(
    three_patients, tiny, monkeypatch
):
    class Library:
        def LPIPS(self, net, verbose):
            return lambda a, b: a.shape[1] + (a - b).abs().mean() + (b.abs().max() > 1)

    monkeypatch.setattr("toolkit.quality.perceptual.require", lambda *names: Library())
    row = toolkit.evaluate(tiny, three_patients, lpips=True, runtime="torch")[0]
    low, full = (x.clip(-300, 300) / 300 for x in patient(0))
    assert row.lpips == pytest.approx(3 + np.abs(low - full).mean())
    monkeypatch.setattr(Library, "LPIPS", lambda *_, **__: (three_patients / "alex").read_bytes())
    with pytest.raises(UnavailableError, match="weights, which cannot be had"):
        toolkit.evaluate(tiny, three_patients, lpips=True, runtime="torch")
