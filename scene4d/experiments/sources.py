"""Driving sources from the `data` config group."""

from pathlib import Path
from typing import Any, Literal

from scene4d.datamodules.driving.class_map import ClassMappedSource
from scene4d.datamodules.driving.labelled import LabelledSource
from scene4d.datamodules.driving.selection import read_clip_list
from scene4d.datamodules.driving.source import DrivingSource
from scene4d.experiments.config.instantiate import Config, instantiate_target
from scene4d.experiments.specs.base import CLIP_LIST_SUFFIX
from scene4d.utils.errors import UserError

Purpose = Literal["train", "val"]

# The keys of a `data` config that are not arguments of its `_target_`.
_RESERVED_KEYS = (
    "domain",
    "split",
    "train_split",
    "val_split",
    "train_options",
    "weight",
    "labels_dir",
    "levelled",
    "class_map",
)


def make_source(data: Config, purpose: Purpose = "val") -> DrivingSource:
    """Return the source of a `data` config, or the first source of a mix."""
    return _make_member_source(_get_members(data)[0], purpose)


def make_sources(data: Config, purpose: Purpose) -> list[tuple[DrivingSource, float]]:
    """Return each source of a `data` config with its sampling weight.

    For training, the entries of `train_options` replace the source's arguments. A mix validates on its first source.
    """
    members = _get_members(data)[:1]
    if purpose == "train":
        members = [member | (member.get("train_options") or {}) for member in _get_members(data)]
    return [(_make_member_source(member, purpose), member.get("weight", 1.0)) for member in members]


def make_sources_by_rig(data: Config, purpose: Purpose) -> list[DrivingSource]:
    """Return the clips of one dataset's split as one source for each set of cameras."""
    source = make_source(data, purpose)
    groups = source.group_clips_by_rig()
    if len(groups) == 1:
        return [source]
    sources = []
    for group in groups:
        clip_names = [source.clips[clip].name for clip in group]
        sources.append(make_source(data | {"split": clip_names, "cameras": list(source.get_camera_names(group[0]))}))
    return sources


def list_distinct_splits(data: Config) -> dict[str, Config]:
    """Return a config with `split` set for each split that training would open, by a name for messages."""
    members = _get_members(data)
    prefixes = [f"{name} " for name in data["sources"]] if "sources" in data else [""]
    splits = {}
    for prefix, member in zip(prefixes, members, strict=True):
        train_member = member | (member.get("train_options") or {})
        train_member |= {"split": _get_split(train_member, "train")}
        val_member = member | {"split": _get_split(member, "val")}
        if train_member == val_member:
            splits[f"{prefix}train and val"] = val_member
        else:
            splits |= {f"{prefix}train": train_member, f"{prefix}val": val_member}
    return splits


def _get_members(data: Config) -> list[Config]:
    if data.get("domain") != "driving":
        raise UserError(
            f"This needs a driving dataset, such as data=street or data=nuscenes, got data.domain={data.get('domain')}."
        )
    return list(data["sources"].values()) if "sources" in data else [data]


def _get_split(member: Config, purpose: Purpose) -> Any:
    """`split` serves both purposes; without it, each takes `train_split` or `val_split`."""
    split = member.get("split") or member.get(f"{purpose}_split")
    if split is None:
        raise UserError(f"The data config needs data.split or data.{purpose}_split, but both are null.")
    return split


def _make_member_source(member: Config, purpose: Purpose) -> DrivingSource:
    split = _get_split(member, purpose)
    if isinstance(split, str) and split.lower().endswith(CLIP_LIST_SUFFIX):
        split = read_clip_list(Path(split).expanduser())
    elif isinstance(split, int):  # a directory such as 2024
        split = str(split)
    options = {key: value for key, value in member.items() if key not in _RESERVED_KEYS}
    source = instantiate_target(options, split=split)
    if member.get("labels_dir"):
        source = LabelledSource(source, member["labels_dir"], member.get("levelled", False))
    elif member.get("levelled"):
        raise UserError("data.levelled=true needs data.labels_dir, which holds the estimated elevations.")
    return ClassMappedSource(source, member["class_map"]) if member.get("class_map") else source
