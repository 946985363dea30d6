"""Fills the docs' tables from benchmarks/results: python update_docs.py [--check]

A table stands between `<!-- table: NAME -->` and `<!-- end -->`.
"""

import re
import sys
from pathlib import Path

import msgspec

import toolkit
from toolkit.bench.markup import Column, Table, markdown_grid
from toolkit.bench.tables import OVER_ANY, OVER_FP32, fastest, model_tables, suite_tables
from toolkit.networks import NETWORKS
from toolkit.reporting.evidence import Report
from toolkit.reporting.page import figure

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks/results"
MARKED = re.compile(r"(<!-- table: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
PATHS = {"Plain fp32": "plain fp32", "Plain bf16": "plain bf16", "Ours fp32": "ours fp32"}
PATHS["Ours, auto"] = "ours auto 1"


def models(pattern):
    return [m for file in sorted(RESULTS.glob(pattern)) for m in toolkit.read_results(file).models]


def headline():
    def cell(case):
        error = "under 0.001" if case.error_rms_hu < 0.001 else f"{case.error_rms_hu:.2g}"
        return f"{case.median_ms:.0f} ms, {error} HU"

    headings = "Plain OpenVINO", "The same in bf16", "toolkit", "With --precision auto"
    return [
        {Column("Model"): model.model}
        | {
            Column(h): cell(fastest(model, p))
            for h, p in zip(headings, PATHS.values(), strict=True)
        }
        for model in models("ct-512-cpu.json")
    ]


def ct_models():
    return [
        {Column("Model"): model.model} | row
        for model in models("ct-512-cpu.json")
        for row in model_tables(model)[0].rows
    ]


def summary(model):
    paths = PATHS | ({} if model.unit else {"Ours, auto": "ours auto 0.001"})
    cases = {heading: fastest(model, path) for heading, path in paths.items()}
    plain, _, ours, auto = cases.values()
    return {Column(heading, "{:,.0f}"): case.median_ms for heading, case in cases.items()} | {
        Column("fp32 over plain", OVER_FP32.form): ours.speedup,
        Column("auto over plain fp32", OVER_FP32.form): auto.speedup,
        Column("auto over any plain", OVER_ANY.form): auto.speedup_any,
        Column("Plain MiB", "{:,.0f}"): plain.peak_mib,
        Column("Ours fp32 MiB", "{:,.0f}"): ours.peak_mib,
    }


def sizes():
    found = sorted(models("ct-dfds-*-cpu.json"), key=lambda model: model.size)
    return [{Column("Size"): "{}x{}".format(*model.size)} | summary(model) for model in found]


def networks():
    found = {model.network: model for model in models("networks-512-cpu/*.json")}
    return [
        {Column("Network"): name, Column("GMACs", "{:.1f}"): found[name].counts.macs / 1e9}
        | summary(found[name])
        for name in NETWORKS
        if name in found
    ]


def suite(file, name):
    results = toolkit.read_results(RESULTS / file)
    (found,) = (each for each in results.suites if each.name == name)
    return found, suite_tables(found, results)


def speed(*names):
    """Size and speed side by side, each row once."""
    rows = {}
    for name in names:
        _, (size, time) = suite("speed-cpu.json", name)
        for counted, timed in zip(size.rows, time.rows, strict=True):
            rows.setdefault(tuple(timed.values())[2:4], counted | timed)
    return list(rows.values())


def quality(name):
    """PSNR here and, in brackets, in the paper: a column for each dataset that was scored."""
    found, _ = suite("quality-cpu.json", name)
    scored = {score.dataset for score in found.scores if score.here}
    rows = {}
    for score in found.scores:
        if score.sigma is None and score.dataset in scored:
            here = f"{score.here.psnr_db:.2f}" if score.here else score.status
            paper = f" ({score.published.psnr_db:.2f})" if score.published else ""
            row = rows.setdefault(score.label, {Column("Row"): score.label})
            row[Column(score.dataset, "{}")] = here + paper
    return list(rows.values())


def reports(*names):
    rows = {}
    for name in names:
        report = msgspec.json.decode((RESULTS / f"report-{name}.json").read_bytes(), type=Report)
        for m in report.physics.measures:
            if not re.search(r"TTF 10%|dose (?!0\.25)|rod$", m.name):
                row = rows.setdefault(m.name, {Column("Measure"): m.name, Column("Unit"): m.unit})
                row[Column("Before", "{}")] = figure(m, m.before, margin=False)
                worse = ", worse" if m.verdict == "worse" else ""
                row[Column(name, "{}")] = figure(m, m.after, margin=False) + worse
    return list(rows.values())


TABLES = {f.__name__: f for f in (headline, ct_models, sizes, networks, speed, quality, reports)}


def filled(found):
    name, *arguments = found[2].split()
    return f"{found[1]}{markdown_grid(Table('', TABLES[name](*arguments)))}\n{found[3]}"


def main(check):
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        text = page.read_text("utf-8")
        if (fresh := MARKED.sub(filled, text)) != text:
            if check:
                sys.exit(
                    f"{page.name} is out of date. Run: python benchmarks/scripts/update_docs.py"
                )
            page.write_text(fresh, "utf-8")


if __name__ == "__main__":
    main("--check" in sys.argv)
