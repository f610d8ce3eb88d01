"""The half of `scene4d inspect` that reads a driving dataset."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from scene4d.datamodules.driving.image_fit import fit_images
from scene4d.datamodules.driving.recorded import RecordedSource
from scene4d.datamodules.driving.source import DrivingSource, select_evenly_spaced
from scene4d.datamodules.driving.validation import get_label_kinds, has_poses, validate_clip_rig
from scene4d.experiments.config.instantiate import Config
from scene4d.experiments.sources import list_distinct_splits, make_source
from scene4d.io.inspection import Inspection
from scene4d.report.datasets import draw_frame_labels
from scene4d.utils.errors import UserError

_OVERLAY_WIDTH_PX = 800
_LEFT_OUT_KEYS = {"clips_left_out": "clips left out", "frames_left_out": "frames left out", "subset": "a subset"}


def inspect_dataset(data: Config, sample_count: int) -> Inspection:
    """Describe and check each split of a `data` config, and draw `sample_count` of their keyframes in all.

    Raises:
        UserError: No split can be opened.
    """
    inspection = Inspection()
    sources = {}
    errors = []
    for name, member in list_distinct_splits(data).items():
        try:
            sources[name] = make_source(member)
        except UserError as error:
            errors.append(error)
            inspection.left_out.append(f"{name}: the split does not open, so training would stop. {error}")
    if not sources:
        raise errors[0]
    for index, (name, source) in enumerate(sources.items()):
        inspection.found |= {f"{name}: {key}": value for key, value in _describe_source(source).items()}
        protocol = source.protocol
        inspection.left_out += [
            f"{name}: {text}: {protocol[key]}." for key, text in _LEFT_OUT_KEYS.items() if key in protocol
        ]
        _check_source(source, inspection)
        _draw_overlays(source, len(range(index, sample_count, len(sources))), inspection)
    inspection.problems = list(dict.fromkeys(inspection.problems))
    return inspection


def _describe_source(source: DrivingSource) -> dict[str, str]:
    frame_count = sum(len(clip.times_us) for clip in source.clips)
    keyframe_count = sum(int(clip.is_keyframe.sum()) for clip in source.clips)
    duration_s = sum(int(clip.times_us[-1] - clip.times_us[0]) for clip in source.clips) / 1e6
    frames = f"{frame_count:,}, of which {keyframe_count:,} are keyframes"
    if duration_s:
        frames += f"; {duration_s:,.1f} s at {(frame_count - len(source.clips)) / duration_s:.3g} Hz"
    description = {"clips": f"{len(source.clips):,}, the first {source.clips[0].name}", "frames": frames}
    groups = source.group_clips_by_rig()
    for number, group in enumerate(groups, 1):
        key = "cameras" if len(groups) == 1 else f"cameras of rig {number} ({len(group):,} clips)"
        description[key] = _describe_cameras(source, group[0])
    label_kinds = ["poses"] * has_poses(source) + sorted(get_label_kinds(source))
    description["labels"] = ", ".join(label_kinds) or "none"
    description |= {kind: str(source.protocol[kind]) for kind in label_kinds if kind in source.protocol}
    if "boxes" in label_kinds:
        description["box classes"] = ", ".join(source.spec.box_classes)
    return description


def _describe_cameras(source: DrivingSource, clip: int) -> str:
    names = source.get_camera_names(clip)
    sizes = source.get_image_sizes(clip)
    if sizes is None:
        return ", ".join(names)
    return ", ".join(f"{name} ({width}x{height})" for name, (height, width) in zip(names, sizes, strict=True))


def _check_source(source: DrivingSource, inspection: Inspection) -> None:
    reader = source.unwrap()
    if not isinstance(reader, RecordedSource):
        return
    with _record_problem(inspection):
        reader.validate_files()
    for clip in reader.select_clips_to_validate():
        with _record_problem(inspection):
            inspection.checks.append(validate_clip_rig(reader, clip))


def _draw_overlays(source: DrivingSource, count: int, inspection: Inspection) -> None:
    """Draw `count` keyframes, evenly spaced over the split."""
    cumulative_counts = np.cumsum([clip.is_keyframe.sum() for clip in source.clips])
    for position in select_evenly_spaced(int(cumulative_counts[-1]), count):
        clip = int(np.searchsorted(cumulative_counts, position, "right"))
        frame = int(np.flatnonzero(source.clips[clip].is_keyframe)[position - cumulative_counts[clip]])
        with _record_problem(inspection):
            sizes = source.get_image_sizes(clip)
            height, width = Counter(sizes or [(9, 16)]).most_common(1)[0][0]
            size = (2 * max(round(_OVERLAY_WIDTH_PX * min(height / width, 2) / 2), 1), _OVERLAY_WIDTH_PX)
            fitted_source = fit_images(source, "pad" if sizes else "stretch", size)
            sample = fitted_source.load(clip, [frame], size, ("depth", "boxes"))
            figure = draw_frame_labels(sample, source.get_camera_names(clip), source.spec.box_classes)
            inspection.overlays[f"{source.clips[clip].name}, frame {frame}"] = figure


@contextmanager
def _record_problem(inspection: Inspection) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        inspection.problems.append(str(error))
