"""Fills the docs' tables from benchmarks/results: python update_docs.py [--check]

A table stands between `<!-- table: NAME -->` and `<!-- end -->`.
"""

import re
import sys
from pathlib import Path

import msgspec

import toolkit
from toolkit.bench.markup import Column, Table, markdown_grid
from toolkit.bench.tables import OVER_ANY, fastest, model_tables, suite_tables, timed
from toolkit.reporting.evidence import Report
from toolkit.reporting.page import figure

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks/results"
MARKED = re.compile(r"(<!-- table: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def models(pattern):
    return [m for file in sorted(RESULTS.glob(pattern)) for m in toolkit.read_results(file).models]


def default(model):
    """What a user gets without options."""
    return fastest(model, "ours int16") or fastest(model, "ours fp32")


def plain(model):
    return min((c for c in timed(model) if c.variant == "plain"), key=lambda case: case.median_ms)


def headline():
    return [
        {
            Column("Model"): model.model,
            Column("Fastest plain export", "{:,.0f} ms"): plain(model).median_ms,
            Column("toolkit", "{:,.0f} ms"): default(model).median_ms,
            Column("Speed-up", "{:.1f}x"): default(model).speedup_any,
            Column("Precision"): default(model).precision,
            Column(
                "Largest error"
            ): f"{default(model).error_max_hu:.1g} {model.unit or 'of the range'}",
        }
        for model in models("shipped-512-cpu.json")
        if model.unit
    ]


def shipped():
    return [
        {Column("Model"): model.model}
        | {Column(c.heading.replace(" HU", " error"), c.form): value for c, value in row.items()}
        for model in models("shipped-512-cpu.json")
        for row in model_tables(model)[0].rows
    ]


def summary(model):
    ours = default(model)
    return {
        Column("Plain ms", "{:,.1f}"): plain(model).median_ms,
        Column("Ours ms", "{:,.1f}"): ours.median_ms,
        Column("Speed-up", OVER_ANY.form): ours.speedup_any,
        Column("Runs on"): f"{ours.runtime}, {ours.precision}",
        Column("Speed-up in fp32", OVER_ANY.form): fastest(model, "ours fp32").speedup_any,
        Column("Plain MiB", "{:,.0f}"): plain(model).peak_mib,
        Column("Ours MiB", "{:,.0f}"): ours.peak_mib,
    }


def sizes():
    found = sorted(models("sizes-cpu/*.json"), key=lambda model: (model.model, model.size))
    return [
        {Column("Model"): model.model, Column("Size"): "{}x{}".format(*model.size)} | summary(model)
        for model in found
    ]


def networks():
    return [
        {Column("Network"): file.stem, Column("GMACs", "{:.1f}"): model.counts.macs / 1e9}
        | summary(model)
        for file in sorted(RESULTS.glob("networks-512-cpu/*.json"))
        for model in toolkit.read_results(file).models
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
        for counted, times in zip(size.rows, time.rows, strict=True):
            rows.setdefault(tuple(times.values())[2:4], counted | times)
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


TABLES = {f.__name__: f for f in (headline, shipped, sizes, networks, speed, quality, reports)}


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
