"""Writes results in the format that a file's name asks for."""

from pathlib import Path

from toolkit.bench import markup
from toolkit.bench.results import Results, save
from toolkit.bench.tables import tables_of
from toolkit.errors import ToolkitError
from toolkit.files import PathLike, is_writable, refuse_existing, staged

TEXTS = {".csv": markup.as_csv, ".md": markup.as_markdown, ".tex": markup.as_latex}
SUFFIXES = (".json", *TEXTS, ".svg", ".png", ".pdf")


def check_output(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise ToolkitError(
            f"The format of {path} is unknown.\nEnd its name in one of: {', '.join(SUFFIXES)}."
        )
    refuse_existing(path)
    if not is_writable(path.parent):
        raise ToolkitError(f"Cannot write in {path.parent}.\nChoose another output.")


def write_results(results: Results, output: PathLike) -> None:
    """To a new file: all as `.json`, tables as `.csv`, `.md` or `.tex`, or a plot of time against
    quality as `.svg`, `.png` or `.pdf`."""
    check_output(path := Path(output))
    suffix = path.suffix.lower()
    with staged(path) as draft:
        if suffix == ".json":
            save(results, draft)
        elif suffix in TEXTS:
            draft.write_bytes(TEXTS[suffix](tables_of(results)).encode())
        else:
            from toolkit.bench.plots import time_against_quality

            draft.write_bytes(time_against_quality(results, suffix[1:]))
