"""A table of figures, and its text as CSV, Markdown or LaTeX. Names stay text in each."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

Cell = str | float | None

LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # After \\, a bracket or a star would be its argument.
        "[": "{[}",
        "*": "{*}",
        "-": "-{}",
        '"': "''",
    }
)


@dataclass(frozen=True)
class Column:
    """`form` formats its figures. Without one it holds text."""

    heading: str
    form: str | None = None

    def text(self, cell: Cell) -> str:
        return "-" if cell is None else (self.form or "{}").format(cell)


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[dict[Column, Cell]]
    notes: list[str] = field(default_factory=list)

    @cached_property
    def columns(self) -> list[Column]:
        """Those that hold anything."""
        every = dict.fromkeys(column for row in self.rows for column in row)
        return [c for c in every if any(row.get(c) is not None for row in self.rows)]

    def text(self) -> list[list[str]]:
        """The headings, then each row."""
        body = [[column.text(row.get(column)) for column in self.columns] for row in self.rows]
        return [[column.heading for column in self.columns], *body]


def as_csv(tables: Sequence[Table]) -> str:
    """All rows under one line of headings, with figures unrounded."""
    rows = [
        {"Table": _inert(table.title)} | {c.heading: _inert(row.get(c)) for c in table.columns}
        for table in tables
        for row in table.rows
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def markdown_grid(table: Table) -> str:
    headings, *body = ([_markdown(cell) for cell in row] for row in table.text())
    rule = ["---:" if column.form else "---" for column in table.columns]
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, rule, *body))


def as_markdown(tables: Sequence[Table]) -> str:
    parts = []
    for table in tables:
        grid = [markdown_grid(table)] if table.rows else []
        parts += [f"### {_markdown(table.title)}", *grid, *map(_markdown, table.notes)]
    return "\n\n".join(parts) + "\n"


def as_latex(tables: Sequence[Table]) -> str:
    """For `\\input`, with the packages booktabs and adjustbox."""
    lines = [r"% Needs \usepackage{booktabs,adjustbox}"]
    for table in tables:
        lines += [r"\begin{table}", r"\centering", rf"\caption{{{_latex(table.title)}}}"]
        if table.rows:
            headings, *body = (" & ".join(map(_latex, row)) + r" \\" for row in table.text())
            sides = "".join("r" if column.form else "l" for column in table.columns)
            lines += [r"\begin{adjustbox}{max width=\linewidth}", rf"\begin{{tabular}}{{{sides}}}"]
            lines += [r"\toprule", headings, r"\midrule", *body, r"\bottomrule"]
            lines += [r"\end{tabular}", r"\end{adjustbox}"]
        lines += [
            rf"\par\smallskip\raggedright\footnotesize {_latex(note)}" for note in table.notes
        ]
        lines += [r"\end{table}", ""]
    return "\n".join(lines)


def _inert(cell: Cell) -> Cell:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(cell, str):
        return cell
    text = _one_line(cell)
    # Where lists are parted by semicolons, a cell starts after each.
    return re.sub(r"(^|;)(?=\s*[=+\-@])", r"\1'", text)


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", _one_line(text))


def _latex(text: str) -> str:
    return _one_line(text).translate(LATEX)


def _one_line(text: str) -> str:
    return " ".join(text.split())
