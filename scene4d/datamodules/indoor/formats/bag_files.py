"""The storage files of a bag, including those that a recorder left behind when it was killed."""

import io
import re
import struct
from pathlib import Path
from typing import Any

from scene4d.datamodules.indoor.formats.directories import find_children, parse_frame_number

_MCAP_MAGIC = b"\x89MCAP0\r\n"
_RECORD_HEADER = struct.Struct("<BQ")  # the opcode, and the length of the content
_FOOTER_OPCODE = 0x02
_DATA_END_OPCODE = 0x0F
_FOOTER_WITHOUT_SUMMARY = _RECORD_HEADER.pack(_FOOTER_OPCODE, 20) + bytes(20) + _MCAP_MAGIC


class CutOffMcap:
    """The whole records of an MCAP file that has no footer, as a path that rosbags can open."""

    suffix = ".mcap"

    def __init__(self, path: Path) -> None:
        self.path = path
        self.whole_size = _measure_whole_records(path)

    def __str__(self) -> str:
        return str(self.path)

    def exists(self) -> bool:
        return True

    def is_dir(self) -> bool:
        return False

    def open(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(_FileWithFooter(self.path, self.whole_size))


class _FileWithFooter(io.RawIOBase):
    """The first `size` bytes of a file, followed by a footer."""

    def __init__(self, path: Path, size: int) -> None:
        self._file = path.open("rb", buffering=0)
        self._size = size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            return self._file.seek(self._size + len(_FOOTER_WITHOUT_SUMMARY) + offset)
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        remaining_size = self._size - self._file.tell()
        if remaining_size > 0:
            return self._file.readinto(memoryview(buffer)[:remaining_size])
        content = _FOOTER_WITHOUT_SUMMARY[-remaining_size:][: len(buffer)]
        buffer[: len(content)] = content
        self._file.seek(len(content), io.SEEK_CUR)
        return len(content)

    def close(self) -> None:
        self._file.close()
        super().close()


def list_storage_files(directory: Path) -> list[Path]:
    """Return the files `NAME_0.mcap`, `NAME_1.mcap`, ... (or `.db3`) of one ROS 2 recording, in order; else none."""
    paths = find_children(directory, r".*\.(mcap|db3)")
    is_one_recording = len({re.sub(r"_[0-9]+(?=\.\w+$)", "", path.name) for path in paths}) == 1
    return sorted(paths, key=lambda path: parse_frame_number(path.stem)) if is_one_recording else []


def list_bag_parts(path: Path) -> list[Path | CutOffMcap]:
    """Return what `AnyReader` must open for the bag at `path`."""
    paths = list_storage_files(path) if path.is_dir() else [path]
    parts = [CutOffMcap(file) if _is_cut_off_mcap(file) else file for file in paths if file.stat().st_size]
    parts = [part for part in parts if isinstance(part, Path) or part.whole_size > len(_MCAP_MAGIC)]  # has a header
    metadata_path = path / "metadata.yaml"
    has_metadata = metadata_path.is_file() and metadata_path.stat().st_size > 0
    if not parts or (has_metadata and parts == paths):
        return [path]
    return parts


def _is_cut_off_mcap(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(len(_MCAP_MAGIC) + 1)
        if len(start) <= len(_MCAP_MAGIC) or not start.startswith(_MCAP_MAGIC):
            return _MCAP_MAGIC.startswith(start)
        file.seek(-len(_MCAP_MAGIC), io.SEEK_END)
        return file.read() != _MCAP_MAGIC


def _measure_whole_records(path: Path) -> int:
    """Return the offset after the last record of the data section that was written completely."""
    file_size = path.stat().st_size
    offset = len(_MCAP_MAGIC)
    with path.open("rb") as file:
        while offset + _RECORD_HEADER.size <= file_size:
            file.seek(offset)
            opcode, length = _RECORD_HEADER.unpack(file.read(_RECORD_HEADER.size))
            end = offset + _RECORD_HEADER.size + length
            if opcode in (0, _FOOTER_OPCODE, _DATA_END_OPCODE) or end > file_size:  # 0: allocated, but not written
                break
            offset = end
    return offset
