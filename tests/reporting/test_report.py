import hashlib
import json
import shutil

import numpy as np
import pytest
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select

import toolkit
from browser import opened, requested
from helpers import cli, write_ct
from toolkit import ToolkitError, VerificationError
from toolkit.simulation.phantoms import Phantoms
from toolkit.simulation.scenes import phantom

NAME = "<script>alert(1)<img src=x onerror=alert(2)>=1+1.onnx"
SECRETS = {"PatientName": "Zyxwv^Qrstu", "PatientID": "ID-77341", "InstitutionName": "Klmno Clinic"}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The command's work on an exported ct-fast with a hostile name, and a patient's slice."""
    folder = tmp_path_factory.mktemp("report")
    toolkit.export_model("ct-fast", folder / NAME, res=256)
    noise = np.random.default_rng(0).normal(0, 20, (256, 256))
    pixels = (Phantoms((256, 256)).textured() + noise).astype("i2")
    write_ct(folder / "Zyxwv" / "Qrstu.dcm", pixels, **SECRETS)
    options = "-o", "r.html", "--json", "r.json", "--repeats", 8, "--show-data"
    done = cli("report", folder / NAME, *options, "--data", folder / "Zyxwv", cwd=folder)
    assert done.returncode == 0, done.stderr
    return folder, json.loads((folder / "r.json").read_text()), done.stdout, pixels


@pytest.fixture(scope="module")
def page(made):
    with opened(made[0] / "r.html") as chromium:
        yield chromium


def text(page, name):
    return page.find_element("css selector", name).text


def grey(page, canvas):
    script = """const c = document.getElementById(arguments[0]);
        return Array.from(c.getContext("2d").getImageData(0, 128, c.width, 1).data);"""
    return np.array(page.execute_script(script, canvas))[::4]


def test_the_figures_describe_the_file_on_its_runtime(made):
    folder, figures, _, _ = made
    identity = figures["identity"]
    assert identity["file_sha256"] == hashlib.sha256((folder / NAME).read_bytes()).hexdigest()
    assert (identity["runtime"], figures["reference"]) == ("native", "ct-fast")
    assert 0 < max(case["max"] for case in figures["parity"]["cases"]) < 0.05
    assert figures["parity"]["cases"][-1]["case"] == "data 1"
    (case,) = figures["speed"]["cases"]
    assert case["runtime"] == "native" and case["median_ms"] > 0 and case["peak_mib"] > 10
    noise = {m["name"]: m["verdict"] for m in figures["physics"]["measures"]}
    assert noise["Noise in water"] == noise["Noise in your slice"] == "better"


def test_no_identifier_or_path_is_written(made):
    written = (made[0] / "r.html").read_text() + (made[0] / "r.json").read_text()
    for secret in ("Zyxwv", "Qrstu", *SECRETS.values(), str(made[0].parent)):
        assert secret not in written


def test_the_page_requests_nothing_and_logs_no_error(page, made):
    urls = [url for url in requested(page) if not url.startswith("data:")]
    assert urls == [(made[0] / "r.html").as_uri()]
    assert page.get_log("browser") == []
    widths = page.execute_script("return Array.from(document.images, (i) => i.naturalWidth)")
    assert len(widths) == 3 and min(widths) > 100


def test_a_name_stays_text(page):
    assert text(page, "h1") == NAME and page.title.startswith(NAME)
    assert len(page.find_elements("css selector", "script")) == 2


def test_all_that_is_worse_heads_the_page_and_the_terminal(page, made):
    worse = [m["name"] for m in made[1]["physics"]["measures"] if m["verdict"] == "worse"]
    assert "TTF 50% at +25 HU" in worse
    listed = [line.split(":")[0] for line in text(page, "div.worse ul").splitlines()]
    assert listed == worse and all(name in made[2] for name in worse)


def test_the_viewer_shows_the_models_pixels_in_each_window(page, made):
    before = made[3].astype(float)
    with toolkit.load(made[0] / NAME) as denoise:
        after = denoise(before)
    for window, ends, reach in (("Soft tissue", (-160, 240), 50), ("Lung", (-1350, 150), 100)):
        Select(page.find_element("id", "window")).select_by_visible_text(window)
        for canvas, image, limits in (
            ("before", before, ends),
            ("after", after, ends),
            ("removed", before - after, (-reach, reach)),
        ):
            assert grey(page, canvas) == pytest.approx(
                np.interp(image[128], limits, (0, 255)), abs=1
            )
    shown = grey(page, "before")
    Select(page.find_element("id", "picture")).select_by_visible_text("Rods")
    assert (grey(page, "before") != shown).any()


def test_the_slider_uncovers_the_image_before(page):
    page.find_element("id", "slider").send_keys(Keys.END)
    assert "100%" in page.find_element("id", "after").value_of_css_property("clip-path")


def test_slices_are_pictured_only_if_asked_and_what_was_not_measured_is_said(tiny_fixed, tmp_path):
    write_ct(tmp_path / "a.dcm", phantom((1, 1, 40, 56))[0, 0].astype("i2"))
    for name, show in (("hidden.html", False), ("shown.html", True)):
        found = toolkit.report(tiny_fixed, tmp_path / name, data=tmp_path / "a.dcm", show_data=show)
        written = (tmp_path / name).read_text()
        assert ("Your slice 1" in written, "are not pictured" in written) == (show, not show)
    assert found.physics is None and "they need images of 256 pixels" in written
    assert found.reference is None and "Recorded at export, and not measured again" in written


def test_an_artifact_that_differs_from_its_model_gets_no_page(tiny_fixed, tmp_path):
    with pytest.raises(VerificationError, match="Do not use it"):
        toolkit.report(tiny_fixed, tmp_path / "r.html", against="ct-fast")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "r.pdf"}, r"End its name in \.html"),
        ({"output": "kept.html"}, "already exists"),
        ({"repeats": 2}, "Give 8 to"),
        ({"dose": 25}, "share of the scan's own"),
        ({"against": "general"}, "differ in channels or unit"),
    ],
)
def test_bad_requests_are_refused(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(__file__, "kept.html")
    with pytest.raises(ToolkitError, match=message):
        toolkit.report("ct-fast", **options)
