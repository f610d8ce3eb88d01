"""Selection of a dataset's clips by a list of names, and of its cameras."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from scene4d.io.files import wrap_read_errors
from scene4d.io.provenance import fingerprint_values
from scene4d.utils.errors import UserError, make_unknown_choice_error

logger = logging.getLogger(__name__)

T = TypeVar("T")
Split = str | Sequence[str]  # the name of one of the dataset's splits, or the names of clips from any of them

_MAX_SUGGESTED_CLIPS = 2000
_MAX_LISTED_DIRECTORIES = 10


def read_clip_list(path: Path) -> list[str]:
    """Read a UTF-8 text file with one clip name per line. Blank lines and lines that start with `#` are skipped."""
    with wrap_read_errors(path, "a UTF-8 list of clip names"):
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    names = [line.strip().strip(",;").strip().strip("\"'") for line in lines]
    names = [name for name in names if name and not name.startswith("#")]
    if not names:
        raise UserError(f"{path} lists no clip. Write one clip name per line.")
    return names


def validate_clip_names(names: Sequence[str]) -> list[str]:
    """Return the distinct names of a listed split, sorted."""
    if not isinstance(names, Sequence) or not names:
        raise UserError(f"A split must be a name, a .txt file or a list of clip names, got {names!r}.")
    for name in names:
        if not isinstance(name, str):  # YAML reads 0052 as the octal number 42
            raise UserError(f"Write each clip name of a split as text, such as '0052', got {name!r}.")
    return sorted(set(names))


def select_listed_clips(names: Sequence[str], available: Collection[str], location: object) -> list[str]:
    """Return the distinct `names`, sorted, after checking that the dataset at `location` has each."""
    selected = validate_clip_names(names)
    if missing_names := [name for name in selected if name not in available]:
        error = make_unknown_choice_error("clip", missing_names[0], list(available)[:_MAX_SUGGESTED_CLIPS])
        raise UserError(f"{location} lacks {len(missing_names)} of the {len(selected)} listed clips. {error}")
    return selected


def describe_split(split: Split) -> dict[str, str]:
    """Return the protocol entries of a split. A list is identified by a hash of its names."""
    if isinstance(split, str):
        return {"split": split}
    names = sorted(set(split))
    return {
        "split": f"list of {len(names)} clips ({fingerprint_values(names)[:8]})",
        "subset": "a custom list of clips: not comparable with published scores",
    }


def find_split_directory(root: Path, split: str) -> Path:
    """Return `root / split`, or raise a `UserError` that lists the directories in `root`."""
    names = [path.name for path in _list_directories(root)]
    if not (root / split).is_dir():
        listed_names = ", ".join(names[:_MAX_LISTED_DIRECTORIES]) or "none"
        raise UserError(
            f"{root} has no directory for the split '{split}'. Its directories: {listed_names}. "
            f"If it is itself a split, set data.root={root.parent} data.split={root.name}."
        )
    return root / split


def find_split_clips(root: Path, split: Split, find_clips: Callable[[Path], Mapping[str, T]]) -> list[T]:
    """Return the clips of a dataset that has a directory for each split. The result is empty only for a named split.

    Args:
        root: Holds the splits' directories.
        split: A listed clip is `<clip>`, or `<split>/<clip>` if several splits have one of that name.
        find_clips: Returns the clips in one split's directory, by name.
    """
    if isinstance(split, str):
        return list(find_clips(find_split_directory(root, split)).values())
    clips: dict[str, T] = {}
    full_names: dict[str, list[str]] = {}
    for directory in _list_directories(root):
        for name, clip in find_clips(directory).items():
            full_name = f"{directory.name}/{name}"
            clips[full_name] = clip
            full_names[full_name] = [full_name]
            full_names.setdefault(name, []).append(full_name)
    selected = set()
    for name in select_listed_clips(split, full_names, root):
        if len(full_names[name]) > 1:
            raise UserError(f"The clip name '{name}' is ambiguous. Give one of {', '.join(full_names[name])}.")
        selected.add(full_names[name][0])
    return [clips[name] for name in sorted(selected)]


def select_camera_names(requested: str | Sequence[str] | None, available: Iterable[str]) -> tuple[str, ...]:
    """Return the `requested` cameras as the dataset spells them, or for None all that are `available`."""
    available = tuple(available)
    if requested is None:
        return available
    names_by_spelling = {name.casefold(): name for name in available} | {name: name for name in available}
    names = []
    for spelling in map(str, requested if isinstance(requested, list | tuple) else [requested]):
        name = names_by_spelling.get(spelling) or names_by_spelling.get(spelling.casefold())
        if name is None:
            raise make_unknown_choice_error("camera in data.cameras", spelling, available)
        names.append(name)
    if not names or len(set(names)) < len(names):
        raise UserError(f"data.cameras must list one or more distinct cameras, got {names}.")
    return tuple(names)


def merge_camera_names(rigs: Iterable[Sequence[str]]) -> tuple[str, ...]:
    """Return the cameras of all `rigs`: those of the first of the largest in its order, and then the others."""
    return tuple(dict.fromkeys(name for rig in sorted(rigs, key=len, reverse=True) for name in rig))


def select_rig_cameras(
    requested: Sequence[str] | None, rigs: Sequence[Sequence[str]]
) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
    """Select cameras in a split whose clips may have different ones.

    Returns:
        camera_names: The selected cameras of the whole split.
        selected_rigs: For each of `rigs`, those of `camera_names` that it has, in that order. It may be empty.
    """
    camera_names = select_camera_names(requested, merge_camera_names(rigs))
    return camera_names, [tuple(name for name in camera_names if name in rig) for rig in rigs]


def describe_selection(camera_names: Sequence[str], rigs: Sequence[Collection[str]]) -> dict[str, Any]:
    """Return the protocol entries of `camera_names`, for clips that have the cameras `rigs`; none for all of them."""
    protocol: dict[str, Any] = {}
    if any(set(rig) != set(camera_names) for rig in rigs):
        protocol["cameras"] = list(camera_names)
    if count := sum(set(camera_names).isdisjoint(rig) for rig in rigs):
        protocol["clips_left_out"] = f"{count} without any of data.cameras"
    return protocol


def log_left_out(protocol: Mapping[str, Any]) -> None:
    """Warn of the clips and frames that a source's protocol lists as left out."""
    for kind in ("clips", "frames"):
        if description := protocol.get(f"{kind}_left_out"):
            logger.warning(
                "%s left out of %s (%s): %s.", kind.title(), protocol["dataset"], protocol["split"], description
            )


def validate_box_range(box_range: Sequence[float]) -> tuple[float, ...]:
    """Return `data.box_range` as a tuple."""
    if len(box_range) != 6 or not all(box_range[axis] < box_range[axis + 3] for axis in range(3)):
        raise UserError(f"data.box_range must be a minimum xyz followed by a maximum xyz, got {list(box_range)}.")
    return tuple(box_range)


def _list_directories(root: Path) -> list[Path]:
    if not root.is_dir():
        raise UserError(f"data.root={root} is not a directory.")
    return sorted(path for path in root.glob("[!.]*") if path.is_dir())
