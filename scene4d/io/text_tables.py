"""Plain-text tables of numbers, as poses and calibrations are stored in."""

import re
from pathlib import Path

from scene4d.utils.errors import UserError

_COMMENT_START = re.compile(r"(?:^|\s)(?:#|%|//)")
_ROW_WITH_INVALID_FIRST_CELL = re.compile(r"#[A-Za-z][^\s,;]*(?:[\s,;]+[-+]?\d[\d.e+-]*){3,}\s*")  # not a comment
_CELL = re.compile(r"[^\s,;\[\]\"]+")
_MSVC_NON_FINITE = re.compile(r"-?1\.#\w+")  # ScanNet's poses hold "-1.#INF", as old Microsoft C runtimes print it


def read_raw_lines(path: Path) -> list[str]:
    """Return every line of a UTF-8 file."""
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def remove_comment(line: str) -> str:
    """Return `line` without a comment (from `#`, `%` or `//`) and surrounding space; "" if it holds no value."""
    content = _COMMENT_START.split(line)[0].strip()
    return content if content.strip(',; \t"') else ""


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Return the 1-based number and the content of each line that is neither blank nor a comment."""
    contents = map(remove_comment, read_raw_lines(path))
    return [(line_number, content) for line_number, content in enumerate(contents, 1) if content]


def read_rows(path: Path) -> list[list[float]]:
    """Return the rows of numbers, which spaces, commas, semicolons or brackets separate."""
    return read_table(path)[1]


def read_table(path: Path) -> tuple[list[str], list[list[float]]]:
    """Return the lines above the first row of numbers (comments, titles and column names), and the rows."""
    header_lines = []
    rows: list[list[float]] = []
    for line_number, line in enumerate(read_raw_lines(path), 1):
        content = line.strip() if _ROW_WITH_INVALID_FIRST_CELL.fullmatch(line) else remove_comment(line)
        if "." not in content and re.search(r"\d,\d", content) and re.search(r"\d\"?[;\s]+\"?-?\d", content):
            raise UserError(f"{path}, line {line_number}: write a point for the decimal comma in '{content[:60]}'.")
        cells = _CELL.findall(_MSVC_NON_FINITE.sub("nan", content))
        try:
            row = [float(cell) for cell in cells]
        except ValueError as error:
            if rows or not _is_header(cells):
                raise UserError(f"{path}, line {line_number}: expected numbers, found '{content[:60]}'.") from error
            row = []
        if row:
            rows.append(row)
        elif not rows:
            header_lines.append(line)
    return header_lines, rows


def _is_header(cells: list[str]) -> bool:
    """Return whether the cells are words, and not a row of data with one invalid value."""
    number_count = sum(bool(re.fullmatch(r"[-+]?[\d.]+(e.*)?", cell, re.IGNORECASE)) for cell in cells)
    return (cells[0][0].isalpha() or cells[0][0] == "(") and (len(cells) < 3 or number_count < len(cells) - 1)
