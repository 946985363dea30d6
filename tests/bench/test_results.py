"""Stored results: their tables, their plots, and comparing them."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

import toolkit
from helpers import cli
from toolkit import ToolkitError
from toolkit.bench.markup import Column, Table, as_csv, as_latex, as_markdown

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests/format_1/benchmark.json"
HOSTILE = ["<script>", "=1+1", "@A1", "\t+1", "a;=1", r"\input{x} & $x^2$ #_~%", "[a](b) | *c*\nd"]


def named(name):
    return [Table(name, [{Column("Model"): name, Column("Bias", "{:.1f}"): -1.25}], [name])]


@pytest.fixture(scope="module")
def old():
    return toolkit.read_results(RELEASED)


def changed(results, variant, **factors):
    def change(case):
        if case.variant not in variant or case.status != "ok":
            return case
        return replace(case, **{k: getattr(case, k) * factor for k, factor in factors.items()})

    models = [replace(m, cases=[change(case) for case in m.cases]) for m in results.models]
    return replace(results, models=models)


@pytest.mark.parametrize("name", HOSTILE)
def test_a_name_stays_text_in_csv(name):
    text = as_csv(named(name))
    for delimiter in ",;":
        _, row = csv.reader(io.StringIO(text), delimiter=delimiter)
        assert not any(cell.strip().startswith(tuple("=+@")) for cell in row)
    _, (_, model, bias) = csv.reader(io.StringIO(text))
    assert (model.replace("'", "").split(), float(bias)) == (name.split(), -1.25)


@pytest.mark.parametrize("name", HOSTILE)
def test_a_name_stays_text_in_markdown(name):
    html = MarkdownIt().enable("table").render(as_markdown(named(name)))
    page = ElementTree.fromstring(f"<body>{html}</body>")
    for tag in ("h3", "td", "p"):
        found = next(page.iter(tag))
        assert found.text.split() == name.split() and not len(found)


def test_a_name_stays_text_in_latex():
    rows = {
        name: as_latex(named(name)).split("\\midrule\n")[1].split(" & -")[0] for name in HOSTILE
    }
    assert rows["<script>"] == r"\textless{}script\textgreater{}" and rows["=1+1"] == "=1+1"
    assert rows[HOSTILE[5]] == (
        r"\textbackslash{}input\{x\} \& \$x\textasciicircum{}2\$ \#\_\textasciitilde{}\%"
    )
    assert rows[HOSTILE[6]] == r"{[}a](b) \textbar{} {*}c{*} d"


def test_the_command_writes_each_format_from_stored_results(old, tmp_path):
    hostile = replace(old, models=[replace(old.models[0], model=r"=1+1 $\nothing$ <script>")])
    toolkit.write_results(hostile, tmp_path / "in.json")
    outputs = [word for suffix in ("csv", "md", "tex", "svg") for word in ("-o", f"r.{suffix}")]
    done = cli("bench", "--from", "in.json", *outputs, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    timed = [case for case in old.models[0].cases if case.status == "ok"]
    rows = list(csv.DictReader(io.StringIO((tmp_path / "r.csv").read_text())))
    assert [float(row["Median ms"]) for row in rows] == [case.median_ms for case in timed]
    assert rows[0]["Table"].startswith("'=1+1")
    for text in (done.stdout, (tmp_path / "r.md").read_text(), (tmp_path / "r.tex").read_text()):
        assert all(f"{case.median_ms:,.1f}" in text for case in timed)
    assert not [e for e in ElementTree.parse(tmp_path / "r.svg").iter() if e.tag.endswith("script")]


@pytest.mark.parametrize(
    ("variant", "factors", "verdicts"),
    [
        ("ours", {"median_ms": 1.08, "p95_ms": 1.08}, set()),
        ("ours", {"median_ms": 1.6, "p95_ms": 1.6}, {"regression"}),
        ("ours", {"median_ms": 1.6, "p95_ms": 4}, set()),
        ("ours", {"median_ms": 0.4, "p95_ms": 0.4}, {"better"}),
        ("ours plain", {"median_ms": 1.6, "p95_ms": 1.6}, {"slower, as plain is"}),
        ("plain", {"median_ms": 0.5, "p95_ms": 0.5}, set()),
        ("ours", {"peak_mib": 1.5}, {"regression"}),
    ],
)
def test_only_a_change_beyond_the_noise_is_flagged(old, variant, factors, verdicts):
    comparison = toolkit.compare_results(old, changed(old, variant, **factors))
    assert {change.verdict for change in comparison.changes} - {"same"} == verdicts


def test_real_runs_of_the_same_code_on_different_occasions_show_no_regression():
    suites = toolkit.read_results(ROOT / "benchmarks/results/speed-cpu.json").suites
    (later,) = (suite.models for suite in suites if suite.name == "waveletdfds-5")
    old = toolkit.read_results(Path(__file__).with_name("another_occasion.json"))
    new = replace(old, models=[replace(model, model=model.network) for model in later[:-1]])
    comparison = toolkit.compare_results(old, new)
    assert comparison.changes and not comparison.regressions


def test_a_case_that_now_fails_is_a_regression_and_the_command_exits_1(old, tmp_path):
    failed = {"status": "failed", "reason": "It broke", "median_ms": None}
    cases = [replace(c, **failed) if c.runtime == "torch" else c for c in old.models[0].cases]
    toolkit.write_results(
        replace(old, models=[replace(old.models[0], cases=cases)]), tmp_path / "n.json"
    )
    done = cli("bench", "--from", tmp_path / "n.json", "--compare", RELEASED)
    assert done.returncode == 1 and "Regressions: 1." in done.stdout


@pytest.mark.parametrize("name", ["benchmark.json", "suites.json"])
def test_released_results_open_whole(name, tmp_path):
    def assert_holds(new, stored):
        if isinstance(stored, dict | list):
            for key in stored if isinstance(stored, dict) else range(len(stored)):
                assert_holds(new[key], stored[key])
        else:
            assert new == stored

    toolkit.write_results(toolkit.read_results(RELEASED.with_name(name)), tmp_path / name)
    assert_holds(
        *(json.loads((folder / name).read_text()) for folder in (tmp_path, RELEASED.parent))
    )


def test_lost_quality_is_a_regression():
    old = toolkit.read_results(RELEASED.with_name("suites.json"))
    suite = old.suites[1]
    lower = replace(suite.scores[1], here=replace(suite.scores[1].here, psnr_db=20))
    new = replace(old, suites=[replace(suite, scores=[suite.scores[0], lower])])
    assert [change.new for change in toolkit.compare_results(old, new).regressions] == [20]


def test_results_with_nothing_in_common_are_not_called_equal(old):
    with pytest.raises(ToolkitError, match="no case of ours in common"):
        toolkit.compare_results(old, replace(old, models=[replace(old.models[0], size=(8, 8))]))


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "holds no results"), (b"[1]", "holds no results"), (b'{"version": 9}', "Upgrade")],
)
def test_other_files_are_refused(content, message, tmp_path):
    (tmp_path / "r.json").write_bytes(content)
    with pytest.raises(ToolkitError, match=message):
        toolkit.read_results(tmp_path / "r.json")


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["ct-fast", "--suite", "speed"], 2, "MODEL cannot be used with --suite"),
        (["--set", "steps=1"], 2, "--set cannot be used without --suite"),
        (["-o", "r.xlsx"], 1, "End its name in one of"),
        (["-o", f"{RELEASED}/r.csv"], 1, "Cannot write in"),
        (["--compare", "none.json"], 1, "There is no file"),
    ],
)
def test_a_bad_request_is_refused_before_measuring(words, code, message, tmp_path):
    done = cli("bench", *words, cwd=tmp_path)
    assert done.returncode == code and message in done.stderr


def test_the_docs_tables_are_those_of_the_committed_results():
    command = [sys.executable, ROOT / "benchmarks/scripts/update_docs.py", "--check"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
