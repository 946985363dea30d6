"""Results as tables."""

from collections.abc import Iterator
from itertools import groupby

from toolkit.bench.markup import Cell, Column, Table
from toolkit.bench.results import (
    ALL,
    Benchmark,
    Case,
    ModelResult,
    Results,
    Score,
    SuiteResult,
    Suites,
)

COUNTING = (
    "GMACs cover every convolution, linear layer and attention product, and are half the FLOPs."
)
PAPERS_RULE = (
    "By the paper's rule, parameters leave out Swin's position tables, and FLOPs are the MACs of "
    "the learned convolutions, plus one for each bias addition and each ReLU or GELU output."
)
# Each column of a case, and its field.
ON_HOST = {
    Column("Median ms", "{:,.1f}"): "median_ms",
    Column("p95 ms", "{:,.1f}"): "p95_ms",
    Column("Peak MiB", "{:,.0f}"): "peak_mib",
}
ON_GPU = {
    Column("Device ms", "{:.3f}"): "device_ms",
    Column("Device over any", "{:.2f}x"): "device_speedup",
    Column("Host ms", "{:.2f}"): "median_ms",
    Column("Device MiB", "{:,.0f}"): "device_mib",
}
OVER_FP32, OVER_ANY = Column("Over fp32", "{:.2f}x"), Column("Over any", "{:.2f}x")
ROW, PATH, PSNR = Column("Row"), Column("Path"), Column("PSNR dB", "{:.2f}")
MEASURES = {
    "psnr_db": PSNR,
    "ssim": Column("SSIM", "{:.4f}"),
    "rmse": Column("RMSE", "{:.4f}"),
    "lpips": Column("LPIPS", "{:.4f}"),
}


def tables_of(results: Results) -> list[Table]:
    """The last one's notes end with the method and the machine."""
    if isinstance(results, Benchmark):
        tables = [table for model in results.models for table in model_tables(model)]
    else:
        tables = [table for suite in results.suites for table in suite_tables(suite, results)]
    tables[-1].notes.extend(footnotes(results))
    return tables


def footnotes(results: Results) -> list[str]:
    here = results.environment
    working = [f"{check.name.split()[0]} {check.detail}" for check in here.checks if check.ok]
    notes = [f"Measured on {results.date} with {here.threads} cores: {'; '.join(working)}."]
    if isinstance(results, Benchmark) or any(suite.models for suite in results.suites):
        on_data = isinstance(results, Benchmark) and results.errors_on == "data"
        notes.append(
            f"Times are per image, host to host, over {results.runs * results.processes} runs, and "
            "memory is the whole process's, except under Device. Error is against PyTorch, on "
            f"{'the worst slice' if on_data else 'a phantom'}. Speed-up is over the fastest plain "
            "path in fp32, or in any precision, and is left out if one of those failed."
        )
    if isinstance(results, Suites) and results.resumed:
        notes.append(f"Rows taken from an earlier run that stopped or failed: {results.resumed}.")
    return notes


def model_tables(model: ModelResult) -> list[Table]:
    """One for each device that ran. The last has the notes."""
    title, tables = f"{model.model} at {model.size[0]}x{model.size[1]}", []
    for device, fields in (("cpu", ON_HOST), ("cuda", ON_GPU)):
        rows = [
            {Column("Runtime"): case.runtime, PATH: case.path}
            | {column: getattr(case, field) for column, field in fields.items()}
            | _errors(case, model.unit)
            | {PSNR: case.psnr_db, OVER_FP32: case.speedup, OVER_ANY: case.speedup_any}
            for case in timed(model)
            if case.device == device
        ]
        tables += [Table(f"{title} on {device}", rows)] if rows else []
    tables = tables or [Table(title, [])]
    tables[-1].notes.extend([*_model_notes(model), *_absent(model.cases)])
    return tables


def suite_tables(suite: SuiteResult, results: Suites) -> list[Table]:
    title = f"{suite.name}, {suite.title}"
    if suite.models:
        tables = [_sizes(f"{title}; size", suite), _speeds(f"{title}; speed", suite)]
    else:
        groups = groupby(suite.scores, lambda score: score.dataset)
        tables = [_scores(f"{title}; {name}", list(scores)) for name, scores in groups]
        changed = ", ".join(f"{key}={value}" for key, value in results.changes.items())
        caveat = (
            f"Every recipe was changed to {changed}, so these figures are not comparable with the "
            "published ones."
            if changed
            else "These figures are comparable with the published ones only on the paper's data."
        )
        for table in tables:
            table.notes.append(caveat)
    tables[-1].notes.append(f"The paper is {suite.source}. {suite.note}".strip())
    return tables


def timed(model: ModelResult) -> list[Case]:
    return [case for case in model.cases if case.status == "ok"]


def fastest(model: ModelResult, path: str, device: str = "cpu") -> Case | None:
    cases = [case for case in timed(model) if (case.path, case.device) == (path, device)]
    return min(cases, key=lambda case: case.median_ms or 0, default=None)


def best_of_ours(model: ModelResult) -> list[Case]:
    """For each device and precision, ours on its fastest runtime."""
    kinds = dict.fromkeys((c.path, c.device) for c in timed(model) if c.variant == "ours")
    return [case for kind in kinds if (case := fastest(model, *kind))]


def _sizes(title: str, suite: SuiteResult) -> Table:
    has_rule = all(m.network == "waveletdfds" for m in suite.models)
    rows: list[dict[Column, Cell]] = []
    for model in suite.models:
        counts, paper = model.counts, model.published
        assert counts is not None and paper is not None
        by_rule = (counts.paper_parameters / 1e6, counts.paper_flops / 1e9)
        figures = {
            "Params M": counts.parameters / 1e6,
            "Params M by its rule": by_rule[0] if has_rule else None,
            "Paper params M": paper.parameters_m,
            "GMACs": counts.macs / 1e9,
            "Paper GMACs": paper.macs_g,
            "GFLOPs by its rule": by_rule[1] if has_rule else None,
            "Paper GFLOPs": paper.flops_g,
        }
        rows.append({ROW: model.model} | {Column(k, "{:.2f}"): v for k, v in figures.items()})
    return Table(title, rows, [COUNTING, *[PAPERS_RULE] * has_rule])


def _speeds(title: str, suite: SuiteResult) -> Table:
    pairs = [(model, case) for model in suite.models for case in best_of_ours(model)]
    several = len({(case.path, case.device) for _, case in pairs}) > 1
    rows: list[dict[Column, Cell]] = []
    for model, ours in pairs:
        plain, paper = fastest(model, "plain fp32", ours.device), model.published
        assert paper is not None
        memory = "peak_mib" if ours.device == "cpu" else "device_mib"
        path = f"{ours.device} {ours.path.removeprefix('ours ')}"
        rows.append(
            {
                ROW: model.model,
                PATH: path if several else None,
                Column("Plain ms", "{:,.1f}"): plain.median_ms if plain else None,
                Column("Ours ms", "{:,.1f}"): ours.median_ms,
                Column("Paper ms", "{:,.1f}"): paper.latency_ms,
                OVER_FP32: ours.speedup,
                OVER_ANY: ours.speedup_any,
                Column("Max error", "{:.1g}"): ours.error_max_hu,
                Column("Plain MiB", "{:,.0f}"): getattr(plain, memory, None),
                Column("Ours MiB", "{:,.0f}"): getattr(ours, memory),
                Column("Paper MB", "{:,.0f}"): paper.memory_mb,
            }
        )
    first = suite.models[0]
    assert first.published is not None
    error = "in HU" if first.unit else "a share of the range"
    notes = [
        f"The paper's figures are from an {first.published.hardware}. Here plain is fp32, each is "
        f"on its fastest runtime, and weights are random. Error is {error}. "
        "Memory is the whole process's on a CPU, and the device's on a GPU."
    ]
    for model in suite.models:
        failed = [case for case in model.cases if case.status == "failed"]
        notes += [f"{model.model}: {line}" for line in _absent(failed)]
    return Table(title, rows, notes)


def _scores(title: str, scores: list[Score]) -> Table:
    by_sigma = any(score.sigma is not None for score in scores)
    rows = []
    for score in scores:
        sigma = "mean" if score.sigma is None else f"{score.sigma:g}"
        row: dict[Column, Cell] = {Column("Sigma"): sigma if by_sigma else None, ROW: score.label}
        row |= {column: getattr(score.here, field, None) for field, column in MEASURES.items()}
        row[Column("ms", "{:,.0f}")] = score.latency_ms
        for field, column in MEASURES.items():
            paper = Column(f"Paper {column.heading}", column.form)
            row[paper] = getattr(score.published, field, None)
        rows.append(row)
    notes = []
    if ran := next((score for score in scores if score.here), None):
        dose = None if ran.dataset == ALL else ran.simulated_dose
        simulated = f", simulated at {dose:g} of their dose" if dose else ""
        notes.append(
            f"Means over {ran.slices} test slices{simulated}. RMSE is a share of the window."
        )
    for reason in dict.fromkeys(score.reason for score in scores if score.reason):
        affected = [score for score in scores if score.reason == reason]
        names = ", ".join(dict.fromkeys(score.label for score in affected))
        notes.append(f"{names if ran else 'Every row'}: {affected[0].status}. {reason}.")
    return Table(title, rows, notes)


def _errors(case: Case, unit: str | None) -> dict[Column, Cell]:
    errors = {"RMS": case.error_rms_hu, "Max": case.error_max_hu}
    return {Column(f"{name} {unit or 'error'}", "{:.2g}"): v for name, v in errors.items()}


def _model_notes(model: ModelResult) -> Iterator[str]:
    if (counts := model.counts) is not None:
        yield (
            f"{counts.parameters:,} parameters, {counts.macs / 1e9:.2f} GMACs, "
            f"{counts.flops / 1e9:.2f} GFLOPs."
        )
    if counts is not None and model.network == "waveletdfds":
        yield (
            f"Counted as in the paper: {counts.paper_parameters:,} parameters, "
            f'{counts.paper_flops / 1e9:.2f} G "FLOPs".'
        )
    if (paper := model.published) is not None:
        figures = {"M parameters": paper.parameters_m, 'G "FLOPs"': paper.flops_g}
        figures |= {"ms": paper.latency_ms, "MB": paper.memory_mb}
        known = ", ".join(f"{v:g} {unit}" for unit, v in figures.items() if v is not None)
        yield f"Published: {known} on {paper.hardware}."
    if contexts := [case.context_mib for case in timed(model) if case.context_mib is not None]:
        yield f"The CUDA context takes up to {max(contexts):.0f} MiB more."
    for case in timed(model):
        if case.reduction is not None:
            loss = "" if case.psnr_loss_db is None else f", PSNR lost {case.psnr_loss_db:.3f} dB"
            bias = "" if case.error_bias_hu is None else f"; bias {case.error_bias_hu:+.2g}"
            yield f"{case.path} on {case.runtime}: {case.reduction.mix()}{bias}{loss}."
            yield from case.reduction.kernel_notes()


def _absent(cases: list[Case]) -> list[str]:
    lines = []
    for case in (case for case in cases if case.status != "ok"):
        which = (
            f", {case.path}"
            if case.status == "failed" or case.max_error or case.precision == "int16"
            else ""
        )
        lines.append(f"{case.runtime} {case.device}{which}: {case.status}. {case.reason}")
    return list(dict.fromkeys(lines))
