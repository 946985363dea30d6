import json
import subprocess
import sys

import pytest
from msgspec.structs import replace

import toolkit
from helpers import cli
from toolkit.bench import runner
from toolkit.bench.cases import with_speedups
from toolkit.bench.catalogue import published_for
from toolkit.bench.results import Case
from toolkit.models import resolve


def test_every_runtime_is_timed_plain_and_ours_or_says_why_not(tiny, tmp_path):
    done = cli("bench", tiny, "--res", "48x64", "--runs", 3, "--json", tmp_path / "r.json")
    assert done.returncode == 0, done.stderr
    text = (tmp_path / "r.json").read_text()
    result = json.loads(text)
    (model,) = result["models"]
    cases = {(c["runtime"], c["device"], c["variant"], c["precision"]): c for c in model["cases"]}
    runtimes = ("torch", "onnxruntime", "openvino")
    best = min(cases[runtime, "cpu", "plain", "fp32"]["median_ms"] for runtime in runtimes)
    for runtime in runtimes:
        for variant in ("plain", "ours"):
            case = cases[runtime, "cpu", variant, "fp32"]
            assert 0 < case["median_ms"] <= case["p95_ms"] and case["peak_mib"] > 10
            assert case["error_max_hu"] < 0.05
            assert case["speedup"] == pytest.approx(best / case["median_ms"])
    for case in cases.values():
        assert (case["status"] == "ok") == (case["reason"] is None) == bool(case["median_ms"])
        assert case["status"] == "ok" or case["reason"] in done.stdout
    assert ("tensorrt", "cuda", "ours", "fp32") in cases
    assert f"{model['counts']['parameters']:,} parameters" in done.stdout
    assert "openvino" in result["environment"]["packages"]
    assert str(tmp_path.parent) not in text


def test_an_exported_file_is_timed_at_its_own_size_with_no_baseline(tiny_fixed):
    (model,) = toolkit.benchmark(tiny_fixed, runs=1).models
    timed = [case for case in model.cases if case.status == "ok"]
    assert model.size == (40, 56) and len(timed) >= 2
    assert {(case.variant, case.speedup, case.error_max_hu) for case in timed} == {
        ("ours", None, None)
    }


def test_cases_are_stopped_at_the_time_limit_and_the_file_is_still_written(tiny_fixed, tmp_path):
    toolkit.benchmark(tiny_fixed, device="cpu", time_limit=0.01, json=tmp_path / "r.json")
    cases = json.loads((tmp_path / "r.json").read_text())["models"][0]["cases"]
    assert {(case["device"], case["status"]) for case in cases} == {("cpu", "failed")}
    assert all("--time-limit" in case["reason"] for case in cases)


def test_no_speed_up_is_shown_beside_a_baseline_that_did_not_finish():
    eager = Case(runtime="torch", device="cuda", variant="plain", median_ms=8, device_ms=6)
    ours = replace(eager, variant="ours", precision="fp16", median_ms=2, device_ms=1)
    compiled = Case(runtime="torch", device="cuda", variant="plain", precision="fp16")
    for baseline, expected in [
        (replace(compiled, median_ms=4, device_ms=3), (4, 2, 3)),
        (replace(compiled, status="not run"), (4, 4, 6)),
        (replace(compiled, status="failed"), (4, None, None)),
    ]:
        found = with_speedups([ours, eager, baseline])[0]
        assert (found.speedup, found.speedup_any, found.device_speedup) == expected


def test_a_worker_imports_the_checkout_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    # Without site, nothing that is installed can be found.
    command = [sys.executable, "-SP", "-c", "import toolkit; print(toolkit.__file__)"]
    found = subprocess.check_output(command, cwd=tmp_path, env=runner._environment(), text=True)
    assert found.strip() == toolkit.__file__


def test_the_papers_figures_stand_only_beside_the_papers_network_and_size(tiny):
    assert published_for(resolve("ct-dfds").spec, (512, 512)).latency_ms == 156.4
    assert published_for(resolve("waveletdfds", allow_untrained=True).spec, (512, 512))
    assert published_for(resolve("ct-dfds").spec, (256, 256)) is None
    assert published_for(resolve(tiny).spec, (512, 512)) is None
