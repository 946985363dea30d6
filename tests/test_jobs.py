"""Jobs of many series: failures, reruns, kills and a cluster."""

import errno
import logging
import os
import signal
import subprocess
import sys
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest

import toolkit
from helpers import cli, max_error, reference, write_ct
from toolkit import IncompleteError, ToolkitError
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
        toolkit.denoise(study, out, **identity | {"range": (0, 100)})
    write_ct(study / "a/0.dcm", PIXELS[1, 1], SeriesInstanceUID="1.2.97")
    (out / "b/2.dcm").write_bytes(b"")
    with pytest.raises(IncompleteError) as raised:
        toolkit.denoise(study, out, **identity)
    assert (len(raised.value.result.failed), raised.value.result.complete) == (2, 1)
    assert listing(out) == first | {"b/2.dcm": b""}
    study.with_name("theirs").mkdir()
    with pytest.raises(ToolkitError, match="theirs already exists"):
        toolkit.denoise(study, study.with_name("theirs"), **identity)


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
        from toolkit.images.dicom import Series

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
