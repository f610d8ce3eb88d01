"""The record of what a result was made from: its settings, and fingerprints of its inputs. Imports no torch."""

import errno
import hashlib
import json
import logging
import os
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from pydantic import Field

from scene4d.io.files import read_json, write_text
from scene4d.utils.errors import UserError
from scene4d.utils.validation import Schema, validate_data

logger = logging.getLogger(__name__)

PROVENANCE_FILE = "provenance.json"
LOCK_FILE = ".lock"
VERSION = 1

_MAX_READ_BYTES = 2**27  # per fingerprint
_MAX_READ_FILES = 20_000
_SAMPLE_BLOCK_BYTES = 4096
_MAX_TAIL_BYTES = 2**21
_METADATA_SUFFIXES = (".json", ".yaml", ".yml", ".csv", ".txt", ".xml", ".parquet", ".pkl")
_IGNORED_NAMES = ("__pycache__", "Thumbs.db", "desktop.ini")


@dataclass(frozen=True)
class Change:
    """One difference between two provenance records."""

    key: str
    old_value: Any
    new_value: Any
    is_input: bool = False

    def __str__(self) -> str:
        if self.is_input:
            return f"the content of {self.key} has changed"
        return f"{self.key} was {self.old_value}, now {self.new_value}"


class Provenance(Schema):
    """What a result, or a reusable intermediate, was made from.

    Attributes:
        settings: JSON values by dotted key.
        inputs: Fingerprints by name, from `fingerprint_path` or `fingerprint_values`.
        accepted_changes: Input changes that a resumed run continued across.
        outputs: Names that the run has written in its directory; None while it runs, and after it was killed.
        finished: Whether the run completed.
    """

    version: int = VERSION
    settings: dict[str, Any] = Field(default_factory=dict)
    inputs: dict[str, str] = Field(default_factory=dict)
    accepted_changes: tuple[str, ...] = ()
    outputs: tuple[str, ...] | None = None
    finished: bool = False

    @classmethod
    def create(cls, settings: Mapping[str, Any], inputs: Mapping[str, str | None] | None = None) -> Self:
        """Make a record from nested `settings`. An input whose fingerprint is None is left out."""
        json_settings = json.loads(json.dumps(settings, default=_convert_to_json))
        fingerprints = {name: value for name, value in (inputs or {}).items() if value is not None}
        return cls(settings=flatten_config(json_settings), inputs=fingerprints)

    @classmethod
    def from_dict(cls, content: Any, source: object) -> Self:
        """Validate the output of `to_dict`, as read from the file `source`."""
        if isinstance(content, dict) and isinstance(content.get("version"), int) and content["version"] > VERSION:
            raise UserError(f"{source} has provenance version {content['version']}. Update scene4d to read it.")
        return validate_data(cls, content, source)

    def to_dict(self) -> dict[str, Any]:
        """Return the record as JSON values, for embedding in another file."""
        return self.model_dump()

    def find_changes(self, current: "Provenance") -> list[Change]:
        """Compare this stored record with `current`.

        An absent setting equals None. An input that only one record has is not compared, so a record that was
        migrated from a format without fingerprints matches any input.
        """
        changes = [
            Change(key, self.settings.get(key), current.settings.get(key))
            for key in self.settings | current.settings
            if self.settings.get(key) != current.settings.get(key)
        ]
        return changes + [
            Change(name, fingerprint, current.inputs[name], is_input=True)
            for name, fingerprint in self.inputs.items()
            if not _is_same_input(fingerprint, current.inputs.get(name, fingerprint))
        ]

    def check_unchanged(self, current: "Provenance", subject: str, advice: str) -> None:
        """Raise `UserError("<subject> made from other settings or inputs (<changes>). <advice>")` on any change."""
        if changes := self.find_changes(current):
            raise UserError(f"{subject} made from other settings or inputs ({describe_changes(changes)}). {advice}")


def _is_same_input(first: str, second: str) -> bool:
    """Compare two fingerprints. Modification times count only if both have them for the same location."""
    first_content, *first_stamp = first.split(":")
    second_content, *second_stamp = second.split(":")
    is_same_location = first_stamp[:1] == second_stamp[:1]
    return first_content == second_content and (not is_same_location or first_stamp == second_stamp)


def describe_changes(changes: list[Change], max_count: int = 3) -> str:
    """Join the first `max_count` changes into one line."""
    remainder = [f"and {len(changes) - max_count} more"] if len(changes) > max_count else []
    return "; ".join([*map(str, changes[:max_count]), *remainder])


def flatten_config(node: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Return every leaf of a nested mapping under its dotted key. Lists and empty mappings are leaves."""
    flattened: dict[str, Any] = {}
    for key, value in node.items():
        if isinstance(value, Mapping) and value:
            flattened |= flatten_config(value, f"{prefix}{key}.")
        else:
            flattened[f"{prefix}{key}"] = value
    return flattened


def read_provenance(directory: Path) -> Provenance | None:
    """Read the record in `directory`, or return None if there is none."""
    path = directory / PROVENANCE_FILE
    return Provenance.from_dict(read_json(path), path) if path.exists() else None


def write_provenance(directory: Path, provenance: Provenance) -> None:
    """Replace the record in `directory` atomically."""
    write_text(directory / PROVENANCE_FILE, json.dumps(provenance.to_dict(), indent=2) + "\n")


@contextmanager
def lock_directory(directory: Path, wait: bool = False) -> Iterator[None]:
    """Create `directory` and hold its exclusive lock. The kernel releases the lock if the process is killed.

    Args:
        directory: The directory that the caller is about to write to.
        wait: Block while another process holds the lock, instead of raising `UserError`.
    """
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        if not wait:
            raise UserError(f"Another process is running in {directory}. Nothing was changed.") from None
        logger.info("Waiting for another process that is writing to %s.", directory)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def claim_directory(
    directory: Path, current: Provenance, result_pattern: str, advice: str, migrated: Provenance | None = None
) -> Iterator[None]:
    """Lock a directory of reusable intermediates, check that they are current, and record `current`.

    Args:
        directory: Created if necessary. It may be read-only if its record matches.
        current: What the caller would make the intermediates from.
        result_pattern: Glob of the intermediates. Without a match, any earlier record is replaced.
        advice: The last sentence of the error message, such as "Choose another windows_dir=."
        migrated: The record to compare with if `directory` is in an older format, without `provenance.json`.

    Raises:
        UserError: The intermediates were made from other settings or inputs, or have no record.
    """

    def check_intermediates() -> Provenance | None:
        stored = read_provenance(directory)
        if any(directory.glob(result_pattern)):
            reference = stored or migrated
            if reference is None:
                raise UserError(f"{directory} holds {result_pattern} but no {PROVENANCE_FILE}. {advice}")
            reference.check_unchanged(current, f"The files in {directory} were", advice)
        return stored

    check_intermediates()  # before the lock file is created, so that a refusal changes nothing
    if directory.is_dir() and not os.access(directory, os.W_OK):
        yield
        return
    with lock_directory(directory, wait=True):
        if check_intermediates() != current:
            write_provenance(directory, current)
        yield


def fingerprint_values(*values: Any) -> str:
    """Hash JSON values, dataclasses, bytes, NumPy arrays and CPU tensors, nested in any way, in full."""
    text = json.dumps(values, sort_keys=True, default=_convert_to_hashable_json)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def fingerprint_path(path: Path, excluded: Collection[Path] = (), with_times: bool = False) -> str | None:
    """Fingerprint a file or a directory tree by content, reading at most 128 MiB.

    The result does not depend on the location or on modification times, so a copy has the same fingerprint. Small
    files are read in full, and large ones at evenly spaced offsets. In a tree of more than 20,000 files, every name
    is hashed, but only metadata files and an evenly spaced sample of the others are read. Hidden files, and
    subdirectories that hold the output of a scene4d run, are skipped.

    Args:
        path: The file or directory.
        excluded: Files and subdirectories to skip.
        with_times: If any file was not read in full, append `:<location>:<times>`, the hashes of the real path and of
            those files' sizes and modification times. `Provenance.find_changes` then detects any edit in place.

    Returns:
        16 hexadecimal digits and that suffix, or None if `path` is neither a regular file nor a directory.
    """
    root = os.path.realpath(path)
    if Path(root).is_file():
        files = {"": root}
    elif Path(root).is_dir():
        files = _list_files(root, {os.path.realpath(item) for item in excluded})
    else:
        return None
    names = sorted(files)
    sizes = {name: _get_size_and_time(files[name])[0] for name in _select_files_to_read(names)}
    checksums: dict[str, int | None] = {}
    remaining_bytes = _MAX_READ_BYTES
    covered_names = set()
    # In order of size, so that the bytes that small files leave unused go to the large ones.
    for index, name in enumerate(sorted(sizes, key=sizes.__getitem__)):
        byte_count = min(sizes[name], remaining_bytes // (len(sizes) - index))
        checksums[name] = _compute_checksum(files[name], sizes[name], byte_count)
        remaining_bytes -= byte_count
        if byte_count == sizes[name] or (byte_count >= 2 * _MAX_TAIL_BYTES and zipfile.is_zipfile(files[name])):
            covered_names.add(name)
    fingerprint = fingerprint_values(names, sizes, checksums)
    if with_times and (stamps := [_get_size_and_time(files[name]) for name in names if name not in covered_names]):
        return f"{fingerprint}:{fingerprint_values(root)}:{fingerprint_values(stamps)}"
    return fingerprint


def get_hub_revision(model_name: str) -> str | None:
    """Return the commit of the Hugging Face model `model_name` that the local cache holds, or None."""
    from huggingface_hub import errors, try_to_load_from_cache  # slow to import, and rarely needed

    try:
        config_path = try_to_load_from_cache(model_name, "config.json")
    except errors.HFValidationError:
        return None
    return Path(config_path).parent.name if isinstance(config_path, str) else None


def _list_files(root: str, excluded: set[str]) -> dict[str, str]:
    """Map relative names to paths. Symbolic links are followed, and each directory is visited once."""
    files: dict[str, str] = {}
    visited = {root, *excluded}
    pending = [("", root)]
    while pending:
        prefix, directory = pending.pop()
        try:
            with os.scandir(directory) as iterator:
                entries = {entry.name: entry for entry in iterator}
        except PermissionError:  # such as lost+found
            continue
        if prefix and _is_output_directory(entries):
            continue
        for name in sorted(entries):
            entry = entries[name]
            if name.startswith(".") or name in _IGNORED_NAMES or entry.path in excluded:
                continue
            try:
                is_file = entry.is_file()
            except OSError as error:
                if error.errno not in (errno.ELOOP, errno.EACCES):
                    raise
                continue
            if is_file:
                files[prefix + name] = entry.path
            elif entry.is_dir() and (target := os.path.realpath(entry.path)) not in visited:
                visited.add(target)
                pending.append((f"{prefix}{name}/", target))
    return files


def _is_output_directory(names: Collection[str]) -> bool:
    is_run = "config.yaml" in names and (LOCK_FILE in names or "done" in names)
    return is_run or PROVENANCE_FILE in names or "sweep.json" in names


def _select_files_to_read(names: list[str]) -> list[str]:
    if len(names) <= _MAX_READ_FILES:
        return names
    metadata_names = [name for name in names if name.endswith(_METADATA_SUFFIXES)]
    metadata_names.sort(key=lambda name: name.count("/"))  # calibration lies nearer the root than per-frame files
    sample_count = _MAX_READ_FILES // 2
    stride = -(-len(names) // sample_count)
    return sorted({*metadata_names[:sample_count], *names[::stride]})


def _get_size_and_time(path: str) -> tuple[int, int]:
    try:
        status = os.stat(path)  # noqa: PTH116 (building a Path takes longer than the system call)
    except FileNotFoundError:  # deleted since it was listed
        return 0, 0
    return status.st_size, status.st_mtime_ns


def _compute_checksum(path: str, size: int, byte_count: int) -> int | None:
    """Return the CRC-32 of about `byte_count` bytes of a file, or None if it is unreadable."""
    if byte_count >= size:
        spans = [(offset, _MAX_TAIL_BYTES) for offset in range(0, size, _MAX_TAIL_BYTES)]
    else:
        # A ZIP archive (.ckpt, .npz) ends with the CRC-32 of every member, so its tail covers all its content.
        tail_bytes = min(byte_count // 2, _MAX_TAIL_BYTES)
        block_count = min(max((byte_count - tail_bytes) // _SAMPLE_BLOCK_BYTES, 1), 2048)
        spans = [(size * index // block_count, _SAMPLE_BLOCK_BYTES) for index in range(block_count)]
        spans.append((size - tail_bytes, tail_bytes))
    checksum = 0
    try:
        with Path(path).open("rb", buffering=0) as file:
            for offset, length in spans:
                file.seek(offset)
                checksum = zlib.crc32(file.read(min(length, size - offset)), checksum)
    except OSError:  # the reader that needs the file reports it
        return None
    return checksum


def _convert_to_json(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, set | frozenset):
        return sorted(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "__dataclass_fields__"):
        return {name: getattr(value, name) for name in value.__dataclass_fields__}
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"A value of type {type(value).__name__} cannot be recorded: {value!r}")


def _convert_to_hashable_json(value: Any) -> Any:
    if hasattr(value, "detach"):  # a torch tensor
        value = value.detach().cpu()
        value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    if hasattr(value, "tobytes") and hasattr(value, "dtype") and not value.dtype.hasobject:
        return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    return _convert_to_json(value)
