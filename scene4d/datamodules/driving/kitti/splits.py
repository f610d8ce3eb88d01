"""Which drives and frames of KITTI raw make a split."""

import re
from collections.abc import Sequence
from pathlib import Path

from scene4d.io.files import wrap_read_errors
from scene4d.utils.errors import UserError, make_unknown_choice_error

# The drives from which Eigen et al. (2014) take their 697 test frames.
_EIGEN_TEST_NUMBERS = {
    "2011_09_26": (2, 9, 13, 20, 23, 27, 29, 36, 46, 48, 52, 56, 59, 64, 84, 86, 93, 96, 101, 106, 117),
    "2011_09_28": (2,),
    "2011_09_29": (71,),
    "2011_09_30": (16, 18, 27),
    "2011_10_03": (27, 47),
}
EIGEN_TEST_DRIVES = frozenset(
    f"{date}_drive_{number:04d}" for date, numbers in _EIGEN_TEST_NUMBERS.items() for number in numbers
)
_NAMED_SPLITS = ("train", "val", "all")
# "DATE/DRIVE_sync 69 l", or a path that ends in the frame's file
_FRAME_LINE = re.compile(r"(\d{4}_\d\d_\d\d_drive_\d{4})_sync(?:\s+|/image_0\d/data/)(\d+)")


def find_drives(root: Path) -> dict[str, Path]:
    """Return the drives' directories by name, such as `2011_09_26_drive_0001`."""
    if not root.is_dir():
        raise UserError(f"data.root={root} is not a directory.")
    paths = sorted(path for path in root.glob("*/*_drive_*_sync") if path.is_dir())
    if not paths:
        advice = f" Use data.root={root.parent}." if any(root.glob("*_drive_*_sync")) else ""
        raise UserError(f"data.root={root} holds no directory like 2011_09_26/2011_09_26_drive_0001_sync.{advice}")
    return {path.name.removesuffix("_sync"): path for path in paths}


def select_drives(
    available: Sequence[str], split: str | Sequence[str], splits_directory: Path | None
) -> dict[str, set[int] | None]:
    """Return the split's drives, each with the numbers of its keyframes, or None if every frame is one."""
    if not isinstance(split, str):
        selection: dict[str, set[int] | None] = {_resolve_drive(available, name): None for name in split}
    elif splits_directory is not None:
        listed = _read_frame_list(splits_directory / f"{split}_files.txt")
        selection = {_resolve_drive(available, name): numbers for name, numbers in listed.items()}
    elif split in _NAMED_SPLITS:
        selection = {name: None for name in available if split in ("all", _get_eigen_split(name))}
    else:
        raise make_unknown_choice_error("KITTI split (or give a list of drives)", split, _NAMED_SPLITS)
    if not selection:
        raise UserError(f"The split {split} has no drive under data.root, which holds {', '.join(available[:10])}.")
    return dict(sorted(selection.items()))


def _get_eigen_split(drive_name: str) -> str:
    return "val" if drive_name in EIGEN_TEST_DRIVES else "train"


def _resolve_drive(available: Sequence[str], name: object) -> str:
    """`name` is a drive's full name, or its four-digit number."""
    if not isinstance(name, str):  # YAML reads 0052 as the octal number 42
        raise UserError(f"Write each KITTI drive as text, such as '0052', got the number {name!r}.")
    name = name.removesuffix("_sync")
    matches = [drive for drive in available if name in (drive, drive.rpartition("_")[2])]
    if not matches:
        raise make_unknown_choice_error("drive under data.root", name, available)
    if len(matches) > 1:
        raise UserError(f"The drive {name} is ambiguous. Give one of {', '.join(matches)}.")
    return matches[0]


def _read_frame_list(path: Path) -> dict[str, set[int]]:
    with wrap_read_errors(path, "a list of KITTI frames"):
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    frames: dict[str, set[int]] = {}
    for line_number, line in enumerate(lines, 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        match = _FRAME_LINE.search(line)
        if match is None:
            raise UserError(f"{path}, line {line_number}: expected 'DATE/DRIVE_sync FRAME', got {line!r}.")
        frames.setdefault(match[1], set()).add(int(match[2]))
    return frames
