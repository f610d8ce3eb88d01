"""Formatting a table of results, beside the published figures, as Markdown, CSV and LaTeX."""

import csv
import io
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

SECOND_HAND_MARK = "†"
NOT_COMPARABLE_MARK = "‡"

_CSV_HEADER = ("row", "metric", "mean", "spread", "published", "second_hand", "status", "differs", "protocol")
# A spreadsheet that splits at semicolons or tabs starts a cell after each of those too.
_FORMULA_START = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@])")
_NUMBER = re.compile(r"[+-]?\d*\.?\d+([eE][+-]?\d+)?")
_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    SECOND_HAND_MARK: r"\dag{}",
    NOT_COMPARABLE_MARK: r"\ddag{}",
}


@dataclass
class Cell:
    """One metric of one row, over its seeds. `published` is the paper's text, with any `SECOND_HAND_MARK` last."""

    mean: float | None = None
    standard_deviation: float | None = None
    published: str = ""


@dataclass
class Row:
    """One config. `differences` says why it cannot be compared with the paper, and `protocol` how it was scored."""

    label: str
    status: str
    cells: list[Cell]
    differences: list[str] = field(default_factory=list)
    protocol: dict[str, str] = field(default_factory=dict)


@dataclass
class Table:
    """Each row has one cell per heading."""

    title: str
    headings: list[str]
    rows: list[Row]
    notes: list[str]


def format_markdown(table: Table) -> str:
    """Return a GitHub-flavoured Markdown table with its notes."""
    grid = [[_escape_markdown(text) for text in line] for line in _make_grid(table)]
    widths = [max(3, *map(len, column)) for column in zip(*grid, strict=True)]
    grid.insert(1, ["-" * width for width in widths])
    lines = [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in grid]
    notes = [f"- {_escape_markdown(note)}" for note in _make_notes(table)]
    return "\n".join([f"**{_escape_markdown(table.title)}**", "", *lines, "", *notes, ""])


def format_latex(table: Table) -> str:
    """Return a `table` environment that needs no package."""
    grid = _make_grid(table)
    header, *body = [" & ".join(map(_escape_latex, line)) + r" \\" for line in grid]
    alignment = "l" + "r" * (len(grid[0]) - 2) + "l"
    preamble = [r"\begin{table}", rf"\caption{{{_escape_latex(table.title)}}}", rf"\begin{{tabular}}{{{alignment}}}"]
    notes = [rf"\par{{\footnotesize {_escape_latex(note)}}}" for note in _make_notes(table)]
    return "\n".join([*preamble, header, r"\hline", *body, r"\end{tabular}", *notes, r"\end{table}", ""])


def format_csv(table: Table) -> str:
    """Return one line per row and metric, at full precision. A spreadsheet evaluates no field as a formula."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_CSV_HEADER)
    for row in table.rows:
        for heading, cell in zip(table.headings, row.cells, strict=True):
            fields = (
                row.label,
                heading,
                cell.mean,
                cell.standard_deviation,
                cell.published.removesuffix(SECOND_HAND_MARK),
                int(cell.published.endswith(SECOND_HAND_MARK)),
                row.status,
                "; ".join(row.differences),
                "" if cell.mean is None else _format_protocol(row.protocol),
            )
            writer.writerow([_escape_csv(value) if isinstance(value, str) else value for value in fields])
    return text.getvalue()


FORMATS: dict[str, tuple[str, Callable[[Table], str]]] = {
    "markdown": ("md", format_markdown),
    "csv": ("csv", format_csv),
    "latex": ("tex", format_latex),
}


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\|<>*`\[\]&]|\b_|_\b)", r"\\\1", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(character, character) for character in " ".join(text.split()))


def _escape_csv(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would evaluate."""
    return text if _NUMBER.fullmatch(text) else _FORMULA_START.sub(r"\1'", text)


def _make_grid(table: Table) -> list[list[str]]:
    """Return the header and the rows as text. A column of the paper's follows each metric that has a figure."""
    labels = [f"{row.label} {NOT_COMPARABLE_MARK}".strip() if row.differences else row.label for row in table.rows]
    columns = [["", *labels]]
    for index, heading in enumerate(table.headings):
        cells = [row.cells[index] for row in table.rows]
        columns.append([heading, *map(_format_cell, cells)])
        if any(cell.published for cell in cells):
            columns.append(["paper", *(cell.published for cell in cells)])
    columns.append(["status", *(row.status for row in table.rows)])
    return [list(line) for line in zip(*columns, strict=True)]


def _format_cell(cell: Cell) -> str:
    if cell.mean is None:
        return ""
    digit_count = 3 if abs(cell.mean) < 1 else 2
    deviation = "" if cell.standard_deviation is None else f" ± {cell.standard_deviation:.{digit_count}f}"
    return f"{cell.mean:.{digit_count}f}{deviation}"


def _format_protocol(protocol: Mapping[str, str]) -> str:
    return "; ".join(f"{key}: {value}" for key, value in protocol.items())


def _make_notes(table: Table) -> list[str]:
    cells = [cell for row in table.rows for cell in row.cells]
    notes = list(table.notes)
    if reasons := dict.fromkeys(reason for row in table.rows for reason in row.differences):
        notes.append(f"{NOT_COMPARABLE_MARK} Not comparable with the paper: {'; '.join(reasons)}.")
    if any(cell.published for cell in cells):
        notes.append("The paper's figures are taken from a summary of it; unknown ones are blank.")
    if any(cell.published.endswith(SECOND_HAND_MARK) for cell in cells):
        notes.append(f"{SECOND_HAND_MARK} Known only second-hand, from readers' notes.")
    if any(cell.standard_deviation is not None for cell in cells):
        notes.append("Mean ± standard deviation over seeds.")
    return notes + _make_protocol_notes([row for row in table.rows if row.protocol])


def _make_protocol_notes(rows: list[Row]) -> list[str]:
    """Return one note with the entries that all `rows` share, and one for each row that has further entries."""
    if not rows:
        return []
    shared = {
        key: value for key, value in rows[0].protocol.items() if all(row.protocol.get(key) == value for row in rows)
    }
    notes = [f"Protocol. {_format_protocol(shared)}"] if shared else []
    for row in rows:
        if own_entries := {key: value for key, value in row.protocol.items() if key not in shared}:
            notes.append(f"Protocol of {row.label}. {_format_protocol(own_entries)}")
    return notes
