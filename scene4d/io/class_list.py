"""The reader for class lists such as `classes.txt`."""

import re
from pathlib import Path

from scene4d.io.files import wrap_read_errors
from scene4d.utils.errors import UserError

_COMMENT = re.compile(r"^\s*(?:#|//).*|\s#(?:\s.*|$)")
_INDEX_THEN_NAME = re.compile(r"(?P<index>\d+)(?:\s*[,;:=|\t]\s*|[.)]?\s+)(?P<name>.+)")
_NAME_THEN_INDEX = re.compile(r"(?P<name>.+?)\s*[,;:=|\t]\s*(?P<index>\d+)")
_DELIMITER = re.compile(r"[,;|\t]")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f\x7f]")
_UNDERLINE = re.compile(r"[-=]{3,}")
_HEADER_WORDS = {"categories", "category", "class", "classes", "classname", "id", "index", "labels", "name", "names"}


def read_class_names(path: str | Path) -> list[str]:
    """Read a UTF-8 class list. The name of class `i` is at index `i` of the result.

    Each line holds one name, or each line holds an index and a name (`0 wall`, `0,wall`, `wall: 0`). Comments start
    with `#`. Without indices, a header or a blank line among the names may or may not count as a class, so both are
    rejected.
    """
    with wrap_read_errors(path, "a UTF-8 class list"):
        lines = Path(path).expanduser().read_text(encoding="utf-8-sig").splitlines()
    entries: dict[int, str] = {}  # by 1-based line number; "" for a blank line
    follows_comment = False
    for line_number, line in enumerate(lines, 1):
        text = _COMMENT.sub("", line).strip(" \t,;\N{NO-BREAK SPACE}")
        if not text and _COMMENT.search(line):
            follows_comment = True
        elif text or entries or not follows_comment:  # blank lines may end a leading comment block
            entries[line_number] = text
    named_entries = {line_number: text for line_number, text in entries.items() if text}
    if not named_entries:
        raise UserError(f"{path} contains no class names.")
    for line_number, text in named_entries.items():
        if _CONTROL_CHARACTER.search(text):
            raise UserError(f"{path}, line {line_number}: {text!r} contains a control character.")
    names = _parse_indexed_names(path, named_entries) or _parse_plain_names(path, entries)
    if all(_DELIMITER.search(name) for name in names):
        raise UserError(f"{path} must have one class name per line and no further columns, got {names[0]!r}.")
    return names


def _parse_indexed_names(path: str | Path, entries: dict[int, str]) -> list[str] | None:
    """Return the names of a list with explicit indices and an optional header, or None for any other list."""
    texts = [text.replace('"', "") for text in entries.values()]
    for pattern in (_INDEX_THEN_NAME, _NAME_THEN_INDEX):
        matches = [pattern.fullmatch(text) for text in texts]
        if matches[0] is None and _is_header(texts[0]):
            matches = matches[1:]
        rows = [(int(match["index"]), match["name"].strip()) for match in matches if match]
        if 2 * len(rows) <= len(matches):
            continue
        if len(rows) < len(matches):
            line_number = list(entries)[len(entries) - len(matches) + matches.index(None)]
            raise UserError(
                f"{path}, line {line_number}: {entries[line_number]!r} has no class index, but other lines have one. "
                "Add its index, or start the line with #."
            )
        indices = sorted(index for index, _ in rows)
        if indices != list(range(len(rows))):
            raise UserError(f"{path}: class indices must be 0 to {len(rows) - 1}, each once, got {indices}.")
        return [name for _, name in sorted(rows)]
    return None


def _parse_plain_names(path: str | Path, entries: dict[int, str]) -> list[str]:
    """Return the names of a list in which the line order gives the class index."""
    line_numbers = [line_number for line_number, text in entries.items() if text]
    first_text = entries[line_numbers[0]]
    other_texts = [entries[line_number] for line_number in line_numbers[1:]]
    if _is_header(first_text) or _is_title(first_text, other_texts):
        raise UserError(
            f"{path}, line {line_numbers[0]}: {first_text!r} may be a header or class 0. "
            "Start a header with #, or write each class as INDEX NAME."
        )
    for line_number, text in entries.items():
        if not text and line_number < line_numbers[-1]:
            raise UserError(
                f"{path}, line {line_number} is blank, so the class indices after it are ambiguous. "
                "Delete the line, or put a class name on it."
            )
    return [_remove_quotes(entries[line_number]) for line_number in line_numbers]


def _is_header(text: str) -> bool:
    words = re.findall(r"[a-z]+", text.lower())
    return text.endswith(":") or words == ["label"] or not _HEADER_WORDS.isdisjoint(words)


def _is_title(text: str, other_texts: list[str]) -> bool:
    """Return whether the first line is a Markdown fence, is underlined, or is the only phrase that is capitalised."""
    if text.startswith("```") or any(_UNDERLINE.fullmatch(other) for other in other_texts[:1]):
        return True
    is_phrase = text[0].isupper() and len(text.split()) > 1
    return is_phrase and len(other_texts) > 1 and not any(other[0].isupper() for other in other_texts)


def _remove_quotes(text: str) -> str:
    """Undo the quoting that a spreadsheet applies to a CSV cell."""
    is_quoted = len(text) > 2 and text[0] == text[-1] == '"'
    return text[1:-1].replace('""', '"').strip() if is_quoted else text
