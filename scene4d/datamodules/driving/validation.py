"""The checks that `train`, `eval`, `predict` and `label` run on a driving dataset before their first step."""

import logging
import weakref
from collections.abc import Callable, Collection, Sequence

import numpy as np

from scene4d.datamodules.driving.camera_order import SourceWrapper
from scene4d.datamodules.driving.labelled import LabelledSource
from scene4d.datamodules.driving.recorded import RecordedSource
from scene4d.datamodules.driving.rig_checks.calibration import validate_calibration
from scene4d.datamodules.driving.rig_checks.measurements import validate_measurements
from scene4d.datamodules.driving.rig_checks.probes import ClipProbe, read_clip_probe
from scene4d.datamodules.driving.rig_checks.trajectory import validate_trajectory
from scene4d.datamodules.driving.source import DrivingSource, LabelKind
from scene4d.io.driving import IGNORE_LABEL
from scene4d.utils.errors import UserError

logger = logging.getLogger(__name__)

_validated_readers: weakref.WeakValueDictionary[int, RecordedSource] = weakref.WeakValueDictionary()


def validate_sources(
    sources: Sequence[DrivingSource], tasks: Collection[str] = (), extra_labels: Collection[LabelKind] = ()
) -> None:
    """Test each source's calibration against its own data, and check that every task has some label.

    Args:
        sources: One source, or the members of a mix. Each is tested once per process.
        tasks: Those of "geo", "det", "occ" and "gs" that will be trained.
        extra_labels: The kinds of label that extra heads need.

    Raises:
        UserError: The message names the cause, and the setting or convention that fits the data.
    """
    for source in sources:
        reader = source.unwrap()
        if isinstance(reader, RecordedSource) and id(reader) not in _validated_readers:
            _validate_rig(reader)
            _validated_readers[id(reader)] = reader
    for task in tasks:
        _validate_task_has_labels(sources, task)
    for kind in extra_labels:
        if not any(kind in get_label_kinds(source) for source in sources):
            raise UserError(f"An extra head needs the label '{kind}', which {_describe_sources(sources)} lacks.")


def validate_clip_rig(source: RecordedSource, clip: int) -> str:
    """Test one clip's calibration against its data, and return a sentence with what was measured."""
    try:
        validate_calibration(source.rig(clip), source.get_camera_names(clip), source.readout(clip))
        probe = read_clip_probe(source, clip)
        validate_trajectory(probe)
        validate_measurements(probe)
    except UserError as error:
        raise UserError(f"Clip {source.clips[clip].name}: {error}") from error
    return f"Checked the rig of {source.clips[clip].name}: {_summarise_probe(probe)}."


def _validate_rig(source: RecordedSource) -> None:
    source.validate_files()
    summaries = [validate_clip_rig(source, clip) for clip in source.select_clips_to_validate()]
    if summaries:
        logger.info("%s", summaries[0])


def _summarise_probe(probe: ClipProbe) -> str:
    parts = [f"{len(probe.camera_names)} camera{'s' * (len(probe.camera_names) > 1)}"]
    if (heights := probe.compute_camera_heights()) is not None:
        parts[0] += f", the reference {np.median(heights[:, 0]):.2f} m above the road"
    if (depth := probe.compute_median_depth()) is not None:
        parts.append(f"median depth {depth:.1f} m")
    if len(speeds := probe.compute_speeds()):
        parts.append(f"median speed {np.median(speeds):.1f} m/s")
    return "; ".join(parts)


def _validate_task_has_labels(sources: Sequence[DrivingSource], task: str) -> None:
    name = _describe_sources(sources)
    if task == "geo":
        for source in sources:
            if "depth" in get_label_kinds(source) and not _has_any_depth(source):
                raise UserError(
                    f"{_describe_sources([source])} has LiDAR or depth files, but no frame gets any depth from them. "
                    "Check their times, or run `scene4d label`, which needs no scan at a frame's own time."
                )
        if not any(_has_geometry_label(source) for source in sources):
            raise UserError(f"Task geo has no label: {name} has one camera, and no poses, depth or semantics.")
    elif task == "det":
        annotated_sources = [source for source in sources if "boxes" in get_label_kinds(source)]
        if not annotated_sources:
            raise UserError(f"Task det has no label: {name} has no boxes. Add them, or choose tasks without det.")
        if not any(_has_any_box(source) for source in annotated_sources):
            raise UserError(
                f"Task det has no label: no box of {name} is in view of a camera and within box_range="
                f"{list(annotated_sources[0].spec.box_range)}. Box centres are in metres, in the vehicle frame."
            )
    elif task == "occ":
        if not any("occupancy" in get_label_kinds(source) for source in sources):
            raise UserError(
                f"Task occ has no label: {name} has no occupancy. Give data.labels_dir= (see `scene4d label`) or, "
                "for nuScenes, data.occupancy=; or choose tasks without occ."
            )
        if not any(_has_any_observed_voxel(source) for source in sources):
            raise UserError(
                f"Task occ has no label: every voxel in data.labels_dir of {name} is unobserved. "
                "Run `scene4d label` with a grid.origin and grid.shape that contain the LiDAR's points."
            )
    elif task == "gs":
        for source in sources:
            if not has_poses(source):
                raise UserError(f"Task gs renders held-out frames, but {_describe_sources([source])} has no poses.")


def _describe_sources(sources: Sequence[DrivingSource]) -> str:
    protocols = [source.protocol for source in sources]
    return " + ".join(f"{item.get('dataset', 'the data')} ({item.get('split', 'no split')})" for item in protocols)


def _find_labelled_source(source: DrivingSource) -> LabelledSource | None:
    while isinstance(source, SourceWrapper) and not isinstance(source, LabelledSource):
        source = source.source
    return source if isinstance(source, LabelledSource) else None


def get_label_kinds(source: DrivingSource) -> set[str]:
    """Return the kinds of label that `source` has, with those that `data.labels_dir` adds."""
    if labelled := _find_labelled_source(source):
        is_added = {"semantics": labelled.directory.has_semantics, "occupancy": labelled.provides_occupancy}
        added_kinds = {kind for kind, is_kind_added in is_added.items() if is_kind_added}
        return {"depth"} | added_kinds | get_label_kinds(labelled.source)
    reader = source.unwrap()
    if isinstance(reader, RecordedSource):
        return set(reader.offers)
    # A generated dataset declares its boxes and occupancy in `spec`, and has exact depth and semantics.
    is_declared = {"boxes": source.spec.box_classes, "occupancy": source.spec.grid}
    return {"depth", "semantics"} | {kind for kind, is_kind_declared in is_declared.items() if is_kind_declared}


def has_poses(source: DrivingSource) -> bool:
    """Return whether the dataset has the vehicle's poses."""
    reader = source.unwrap()
    return not isinstance(reader, RecordedSource) or reader.frame(0, 0).global_from_vehicle is not None


def _has_geometry_label(source: DrivingSource) -> bool:
    has_dense_label = bool(get_label_kinds(source) & {"depth", "semantics"})
    return has_dense_label or has_poses(source) or len(source.camera_names) > 1  # the rig's extrinsics are a label


def _has_any_depth(source: DrivingSource) -> bool:
    reader = source.unwrap()
    if _find_labelled_source(source) or not isinstance(reader, RecordedSource):
        return True
    return _search_frames(reader, lambda clip, frame: bool(reader.depth(clip, frame, (32, 32)).any()))


def _has_any_box(source: DrivingSource) -> bool:
    reader = source.unwrap()
    if not isinstance(reader, RecordedSource):
        return True
    min_x, min_y, _, max_x, max_y, _ = reader.spec.box_range

    def has_box_in_range(clip: int, frame: int) -> bool:
        boxes = reader.boxes(clip, frame)
        if boxes is None:
            return False
        x, y, _ = boxes.centre.unbind(-1)
        return bool((boxes.valid & (x >= min_x) & (x <= max_x) & (y >= min_y) & (y <= max_y)).any())

    return _search_frames(reader, has_box_in_range)


def _has_any_observed_voxel(source: DrivingSource) -> bool:
    labelled = _find_labelled_source(source)
    if labelled is None or not labelled.provides_occupancy:
        return "occupancy" in get_label_kinds(source)

    def has_observed_voxel(clip: int, frame: int) -> bool:
        key = (labelled.source.clips[clip].name, int(labelled.source.clips[clip].times_us[frame]))
        directory = labelled.directory
        return directory.has_label(*key, "occupancy") and bool((directory.read_occupancy(*key) != IGNORE_LABEL).any())

    return _search_frames(labelled.source, has_observed_voxel)


def _search_frames(source: DrivingSource, predicate: Callable[[int, int], bool]) -> bool:
    """Return whether any frame satisfies `predicate`. Only a dataset that fails is read in full."""
    read_error = None
    for clip, clip_info in enumerate(source.clips):
        for frame in range(len(clip_info.times_us)):
            try:
                if predicate(clip, frame):
                    return True
            except UserError as error:  # one corrupt file must not block the run
                read_error = read_error or error
    if read_error is not None:
        raise read_error
    return False
