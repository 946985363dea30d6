"""Jobs of many series: failures, reruns, kills and a cluster."""

import errno
import hashlib
import logging
import os
import resource
import signal
import subprocess
import sys
import tracemalloc
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import toolkit
from helpers import cli, max_error, reference, write_ct
from toolkit import IncompleteError, ToolkitError
from toolkit.files import owned_folder
from toolkit.jobs import ledger

PIXELS = np.random.default_rng(0).integers(-200, 200, (3, 3, 40, 56), np.int16)
NAMES = [f"{series}/{z}.dcm" for series in "abc" for z in range(3)]


@pytest.fixture
def study(tmp_path):
    for name, pixels in zip(NAMES, PIXELS.reshape(9, 40, 56), strict=True):
        series = f"1.2.{ord(name[0])}"
        write_ct(tmp_path / "in" / name, pixels, int(name[2]), SeriesInstanceUID=series)
    return tmp_path / "in"


def listing(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.mark.parametrize("kept", [0, 200, -50])
def test_one_bad_series_stops_no_other_and_a_rerun_does_only_it(study, identity, kept):
    out, before = study.with_name("out"), listing(study)
    (study / "b/1.dcm").write_bytes(before["b/1.dcm"][:kept])
    with pytest.raises(
        IncompleteError, match=r"(?s)b/1\.dcm cannot be read.*2 series are complete"
    ):
        toolkit.denoise(study, out, **identity)
    first = listing(out)
    assert list(first) == NAMES[:3] + NAMES[6:]
    (study / "b/1.dcm").write_bytes(before["b/1.dcm"])
    done = toolkit.denoise(study, out, **identity)
    assert (done.series, done.slices, done.complete) == (1, 3, 2)
    assert list(listing(out)) == NAMES and first.items() <= listing(out).items()
    assert toolkit.denoise(study, out, **identity).complete == 3
    assert listing(study) == before


def test_the_command_sums_up_and_exits_1(study, tiny_fixed):
    (study / "b/1.dcm").write_bytes(b"")
    (study / "notes.txt").write_text("x")
    done = cli("denoise", study, "-o", study.with_name("out"), "--model", tiny_fixed)
    assert done.returncode == 1 and "may be incomplete without" in done.stderr
    assert "notes.txt: not an image" in done.stdout and "6 slices in 2 series" in done.stdout


def test_a_rerun_replaces_nothing_and_takes_no_other_result_for_its_own(study, identity):
    out = study.with_name("out")
    toolkit.denoise(study, out, **identity)
    first = listing(out)
    with pytest.raises(IncompleteError, match="not what this input and these options give"):
        toolkit.denoise(study, out, **identity | {"range": (-200, 200)})
    write_ct(study / "a/0.dcm", PIXELS[1, 1], SeriesInstanceUID="1.2.97")
    (out / "b/2.dcm").write_bytes(b"")
    with pytest.raises(IncompleteError) as raised:
        toolkit.denoise(study, out, **identity)
    assert (len(raised.value.result.failed), raised.value.result.complete) == (2, 1)
    assert listing(out) == first | {"b/2.dcm": b""}
    study.with_name("theirs").mkdir()
    with pytest.raises(ToolkitError, match="theirs already exists"):
        toolkit.denoise(study, study.with_name("theirs"), **identity)


@pytest.fixture
def patients(tmp_path):
    """Two files of one name, size and time, as from one archive."""
    for name, pixels in zip("AB", PIXELS, strict=False):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "ct.npy", pixels)
        os.utime(tmp_path / name / "ct.npy", ns=(10**18, 10**18))
    return tmp_path / "A", tmp_path / "B", tmp_path / "out"


def as_format_1(monkeypatch, denoise):
    """Run it, and leave the receipts that format 1 had."""

    def digest(value):
        return hashlib.sha256(repr(value).encode()).hexdigest()

    def text(identity, sources, outputs):
        states = [(file.stat().st_size, file.stat().st_mtime_ns) for file in sources]
        return f"{digest((identity, states))} {digest([file.stat().st_size for file in outputs])}"

    with monkeypatch.context() as patch:
        patch.setattr(ledger, "_receipt_text", text)
        denoise()


@pytest.mark.parametrize("version", [1, 2])
def test_neither_another_patients_result_nor_a_zeroed_one_counts_as_done(
    patients, identity, version, monkeypatch
):
    first, second, out = patients
    denoise = partial(toolkit.denoise, output=out, unit="HU", **identity)
    if version == 1:
        as_format_1(monkeypatch, partial(denoise, first))
    else:
        denoise(first)
    before = listing(out)
    with pytest.raises(IncompleteError, match="not what this input and these options give"):
        denoise(second)
    assert listing(out) == before
    np.save(out / "ct.npy", 0 * PIXELS[0])
    with pytest.raises(IncompleteError, match="not what this input and these options give"):
        denoise(first)
    (out / "ct.npy").write_bytes(before["ct.npy"])
    assert denoise(first).complete == 1
    os.utime(first / "ct.npy")
    assert denoise(first).complete == 1


def test_a_receipt_of_format_1_is_checked_once_and_its_output_kept(study, identity, monkeypatch):
    denoise = partial(toolkit.denoise, study, study.with_name("out"), **identity)
    as_format_1(monkeypatch, denoise)
    before, done = listing(study.with_name("out")), denoise()
    assert (done.complete, done.series) == (3, 0) and listing(study.with_name("out")) == before
    monkeypatch.delattr(ledger, "_same_pixels")
    assert denoise().complete == 3


def test_a_series_that_changes_while_it_is_read_is_not_published(patients, identity):
    first, _, out = patients

    def progress(what, done, total):
        if what == "Processing":
            os.utime(first / "ct.npy")

    with pytest.raises(IncompleteError, match="changed while it was being read"):
        toolkit.denoise(first, out, unit="HU", progress=progress, **identity)
    assert not out.exists()


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.npy"])
def test_a_disk_that_fills_within_a_file_is_noticed(tmp_path, name):
    pixels = np.random.default_rng(0).integers(0, 255, (64, 64), np.uint8)
    source, out = tmp_path / name, tmp_path / f"new-{name}"
    np.save(source, pixels) if name == "a.npy" else Image.fromarray(pixels).save(source)
    image = toolkit.read(source)
    toolkit.write(out, image.pixels, like=image)
    size, limits = out.stat().st_size, resource.getrlimit(resource.RLIMIT_FSIZE)
    out.unlink()
    resource.setrlimit(resource.RLIMIT_FSIZE, (size - 20, limits[1]))
    try:
        with pytest.raises((OSError, ToolkitError)):
            toolkit.write(out, image.pixels, like=image)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not out.exists()


def test_a_fault_in_the_code_is_not_blamed_on_the_disk(study, identity, monkeypatch):
    monkeypatch.setattr("toolkit.jobs.task._results", None)
    with pytest.raises(IncompleteError, match=r"(?s)with TypeError.*fault in toolkit") as raised:
        toolkit.denoise(study, study.with_name("out"), **identity)
    assert "free space" not in str(raised.value)


def test_the_root_is_refused_as_an_output_and_a_name_cannot_command_the_terminal(study):
    with pytest.raises(ToolkitError, match="already exists"):
        toolkit.denoise(study, "/")
    done = cli("denoise", study / "\x1b[2Jabsent", "-o", study.with_name("out"))
    assert "\\x1b[2Jabsent does not exist" in done.stderr and "\x1b" not in done.stderr


def test_a_folder_that_is_given_up_keeps_what_others_put_there(tmp_path):
    folder = tmp_path / "run"
    with pytest.raises(KeyboardInterrupt), owned_folder(folder, ["state"], scratch=["curves"]):
        (folder / "curves").mkdir()
        (folder / "notes.txt").write_text("mine")
        raise KeyboardInterrupt
    assert [file.name for file in folder.iterdir()] == ["notes.txt"]


def test_a_rerun_notices_that_the_users_own_code_changed(study, tmp_path):
    code = "import torch\nclass Net(torch.nn.Module):\n    def forward(self, x): return x + {}\n"
    options = {"model": f"{tmp_path}/net.py:Net", "range": (-1024, 3071), "runtime": "torch"}
    (tmp_path / "net.py").write_text(code.format(0))
    toolkit.denoise(study, tmp_path / "out", **options)
    (tmp_path / "net.py").write_text(code.format(0.01))
    with pytest.raises(IncompleteError, match="already exists"):
        toolkit.denoise(study, tmp_path / "out", **options)


def test_a_kill_leaves_whole_series_and_a_second_run_is_refused_meanwhile(study, tiny_fixed):
    out = study.with_name("out")
    script = (
        "import sys, time, toolkit\n"
        "def progress(what, done, total):\n"
        "    if total and done == 5: print(flush=True); time.sleep(60)\n"
        "toolkit.denoise(*sys.argv[1:3], model=sys.argv[3], progress=progress)"
    )
    command = [sys.executable, "-c", script, study, out, tiny_fixed]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as first:
        try:
            assert first.stdout.readline() == b"\n"
            with pytest.raises(ToolkitError, match="Another run is writing"):
                toolkit.denoise(study, out, model=tiny_fixed)
        finally:
            first.kill()
    assert list(listing(out)) == NAMES[:3]
    done = toolkit.denoise(study, out, model=tiny_fixed)
    assert (done.complete, done.series, list(listing(out))) == (1, 2, NAMES)
    assert all(len(text) < 200 for text in listing(study.with_name(".out.toolkit")).values())


def test_a_move_that_was_cut_off_is_finished_by_the_next_run(study, identity, monkeypatch):
    for name in NAMES:
        (study / name).rename(study / name.replace("/", ""))
    out, merge = study.with_name("out"), ledger._merge

    def dying(source, target):
        if len(listing(out)) == 4:
            raise SystemExit
        merge(source, target)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(ledger, "_merge", dying)
        toolkit.denoise(study, out, **identity)
    done = toolkit.denoise(study, out, **identity)
    assert (done.complete, done.series, len(listing(out))) == (2, 1, 9)


def test_a_full_disk_fails_that_series_and_leaves_no_part_of_it(study, identity, monkeypatch):
    real = Path.open

    def filling(path, mode="r", *arguments, **keywords):
        if "x" in mode and path.match("b/2.dcm"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(path, mode, *arguments, **keywords)

    monkeypatch.setattr(Path, "open", filling)
    with pytest.raises(IncompleteError, match="No space left"):
        toolkit.denoise(study, study.with_name("out"), **identity)
    assert list(listing(study.with_name("out"))) == NAMES[:3] + NAMES[6:]
    assert len(listing(study.with_name(".out.toolkit"))) == 2


def test_no_identifier_reaches_a_message_a_log_or_a_receipt(tmp_path, identity, caplog):
    for name, number in ("good", 1), ("bad", 987654):
        who = {"PatientName": "Secret^Ann", "PatientID": "Secret1", "SeriesNumber": number}
        path = write_ct(
            tmp_path / f"in/{name}/1", PIXELS[0, 0], SeriesInstanceUID=f"1.{number}", **who
        )
        path.write_bytes(path.read_bytes().replace(b"987654", b"Secret"))
    caplog.set_level(logging.DEBUG)
    with warnings.catch_warnings(record=True) as caught, pytest.raises(IncompleteError) as raised:
        warnings.simplefilter("always")
        toolkit.denoise(tmp_path / "in", tmp_path / "out", **identity)
    seen = raised.value, raised.value.result, caplog.text, [str(each.message) for each in caught]
    assert raised.value.result.series == 1
    assert "Secret" not in f"{seen} {listing(tmp_path / '.out.toolkit')}"


def test_memory_does_not_grow_with_the_series(tmp_path, identity):
    peaks = []
    for count in 1, 60, 300:
        np.save(tmp_path / f"{count}.npy", np.zeros((count, 128, 128), np.int16))
        tracemalloc.start()
        toolkit.denoise(tmp_path / f"{count}.npy", f"{tmp_path}/{count}/", unit="HU", **identity)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 20 * 128 * 128 * 6


def test_two_workers_give_the_same_pixels_also_when_one_dies(study, tiny_fixed, tmp_path):
    distributed = pytest.importorskip("distributed")
    toolkit.denoise(study, tmp_path / "here", model=tiny_fixed)
    mark = tmp_path / "died"

    def doom():
        from toolkit.images.dicom.series import Series

        write = Series.write

        def dying(self, results, place, derivation):
            write(self, results, place, derivation)
            if self.files[0].parent.name == "b" and not mark.exists():
                mark.touch()
                os.kill(os.getpid(), signal.SIGKILL)

        Series.write = dying

    local = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster:
        with distributed.Client(cluster) as client:
            client.run(doom)
        address = cluster.scheduler_address
        done = toolkit.denoise(study, tmp_path / "there", model=tiny_fixed, scheduler=address)
    assert mark.exists() and done.slices == 9 and list(listing(tmp_path / "there")) == NAMES
    for series in "abc":
        here, there = (toolkit.read(tmp_path / side / series).pixels for side in ("here", "there"))
        assert np.array_equal(here, there)
    assert len(listing(tmp_path / ".there.toolkit")) == 3


def test_a_folder_of_many_sizes_shares_one_graph(tmp_path, tiny):
    images = [PIXELS[0, 0, : 30 + i] for i in range(6)]
    for i, image in enumerate(images):
        write_ct(tmp_path / f"in/{i}", image, SeriesInstanceUID=f"1.{i}")
    steps = []
    toolkit.denoise(
        tmp_path / "in", tmp_path / "out", model=tiny, progress=lambda *s: steps.append(s[0])
    )
    assert [step for step in steps if "Optimising" in step] == [
        "Optimising and verifying tiny.safetensors for any size"
    ]
    for i, image in enumerate(images):
        expected = reference(tiny, image[None, None].astype(np.float32))
        assert max_error(toolkit.read(tmp_path / f"out/{i}").pixels, expected) < 0.51
