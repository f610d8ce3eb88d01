"""The column order of a trajectory file, from the names in its header or leading comments."""

import re
from collections.abc import Sequence

from scene4d.io.text_tables import remove_comment
from scene4d.utils.errors import UserError

TUM_COLUMNS = ("t", "x", "y", "z", "qx", "qy", "qz", "qw")
_SCALAR_FIRST_COLUMNS = ("t", "x", "y", "z", "qw", "qx", "qy", "qz")

# Names are matched in lower case with "_" between their words, and may have a prefix, as in field.pose.position.x.
_TIME_NAME = re.compile(r"t|ts|(\w+_)?(time|times|timestamp|timestamps|stamp|sec|secs|seconds)(_s|_sec)?")
_POSITION_NAME = re.compile(r"(?:[tp]_?|p_\w+_|(?:\w+_)?(?:pos|position|trans|translation)_?)?([xyz])(?:_m)?")
_QUATERNION_NAME = re.compile(r"(?:[qro]_?|q_\w+_|(?:\w+_)?(?:quat|quaternion|rot|rotation|ori|orientation)_?)([wxyz])")
_SCALAR_FIRST_PHRASE = re.compile(r"[(\[]?\bq?_?w\W*x\W*y\W*z\b[)\]]?")
_SCALAR_LAST_PHRASE = re.compile(r"[(\[]?\bq?_?x\W*y\W*z\W*w\b[)\]]?")


def parse_column_order(header_lines: Sequence[str], quaternion_order: str | None, source: object) -> list[int]:
    """Return the index of each of `TUM_COLUMNS` in the file's rows.

    Args:
        header_lines: The lines above the first row. Without column names in them, the order is TUM's.
        quaternion_order: "xyzw" or "wxyz" overrides the order of the four quaternion columns.
        source: The file, for the error message.

    Raises:
        UserError: A line names some columns in an order that is not TUM's, and does not name all eight.
    """
    columns = list(_find_columns(header_lines, quaternion_order is None, source))
    if quaternion_order is not None:
        quaternion_indices = [index for index, column in enumerate(columns) if column.startswith("q")]
        for index, axis in zip(quaternion_indices, quaternion_order, strict=True):
            columns[index] = f"q{axis}"
    return [columns.index(column) for column in TUM_COLUMNS]


def _find_columns(header_lines: Sequence[str], is_strict: bool, source: object) -> Sequence[str]:
    parsed_lines = [(line, _parse_names(line)) for line in reversed(header_lines)]
    for _, names in parsed_lines:
        for start in reversed(range(len(names) - 7)):
            if set(names[start : start + 8]) == set(TUM_COLUMNS):
                return [name for name in names[start : start + 8] if name]
    for line, names in parsed_lines:
        known_names = [name for name in names if name]
        is_header_row = bool(remove_comment(line)) and len(names) == 8
        if not is_header_row and sum(name.startswith("q") for name in known_names) < 3:
            continue  # a title, or a comment on something else
        for columns in (TUM_COLUMNS, _SCALAR_FIRST_COLUMNS):
            if known_names == [column for column in columns if column in known_names]:
                return columns
        if is_strict or is_header_row:
            raise UserError(
                f"{source}: cannot tell the column order from '{line.strip()[:100]}'. "
                f"Name the eight columns {' '.join(TUM_COLUMNS)}, in the order that the rows have."
            )
    return TUM_COLUMNS


def _parse_names(line: str) -> list[str | None]:
    """Return the column that each name in `line` stands for, or None for another word."""
    text = line.lower().strip().lstrip("#%/ ")
    separator = next((candidate for candidate in ",;\t" if text.count(candidate) >= 7), None)
    text = _SCALAR_FIRST_PHRASE.sub((separator or " ").join(_SCALAR_FIRST_COLUMNS[4:]).center(13), text)
    text = _SCALAR_LAST_PHRASE.sub((separator or " ").join(TUM_COLUMNS[4:]).center(13), text)
    text = re.sub(r"\[[^,\s]*\]|\([^,\s]*\)", "", text)  # units
    cells = text.rpartition(":")[2].split(separator) if separator else re.split(r"[\s,;:=|]+", text)
    names = ("_".join(re.findall(r"[^\W_]+", cell)) for cell in cells)
    return [_identify_column(name) for name in names if name]


def _identify_column(name: str) -> str | None:
    if match := _QUATERNION_NAME.fullmatch(name):
        return f"q{match[1]}"
    if match := _POSITION_NAME.fullmatch(name):
        return match[1]
    return "t" if _TIME_NAME.fullmatch(name) else None


def parse_quaternion_order(header_lines: Sequence[str], source: object) -> str:
    """Return the order in which the header names the quaternion's components, such as "wxyz"; by default "xyzw"."""
    return "".join(column[1] for column in _find_columns(header_lines, True, source) if column.startswith("q"))
