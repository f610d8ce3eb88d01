"""Figures of the detections or tracks in a submission."""

import itertools
from contextlib import suppress

import torch

from scene4d.datamodules.driving.source import DrivingSource
from scene4d.geometry.se3_torch import invert_pose
from scene4d.io.submission import SubmissionKind
from scene4d.report.boxes import MIN_DRAWN_SCORE, draw_box_top_view, draw_boxes_on_images, draw_tracks, filter_tracks
from scene4d.report.page import FigureImage
from scene4d.tracking.benchmark import BoxBenchmark, BoxesByFrame
from scene4d.utils.errors import UserError

_MAX_CLIPS = 4
_IMAGE_SIZE = (270, 480)


def draw_submission_figures(
    source: DrivingSource, benchmark: BoxBenchmark, kind: SubmissionKind, boxes: BoxesByFrame
) -> dict[str, FigureImage]:
    """Return figures of the first clips by caption: a top view, and the middle keyframe's images if they exist."""
    figures = {}
    for clip_index, keys in itertools.islice(benchmark.group_keys_by_clip().items(), _MAX_CLIPS):
        clip_name = source.clips[clip_index].name
        middle_key = keys[len(keys) // 2]
        frame_name = f"{clip_name}, frame {middle_key[1]}"
        keyframe = benchmark.keyframes[middle_key]
        vehicle_from_global = invert_pose(keyframe.global_from_vehicle)
        ground_truth = None
        if kind == "tracking":
            caption = f"tracks with a mean score of at least {MIN_DRAWN_SCORE}, each in its own colour"
            tracks = filter_tracks([boxes[key] for key in keys])
            predicted = tracks[len(keys) // 2].transform(vehicle_from_global)
            positions = torch.stack([benchmark.keyframes[key].global_from_vehicle[:3, 3] for key in keys])
            figures[f"{clip_name}: {caption}, from above"] = draw_tracks(tracks, positions)
        else:
            caption = f"boxes with a score over {MIN_DRAWN_SCORE} (pink) and ground truth (green)"
            detections = boxes[middle_key]
            predicted = detections[detections.score > MIN_DRAWN_SCORE].transform(vehicle_from_global)
            if keyframe.ground_truth is not None:
                ground_truth = keyframe.ground_truth.transform(vehicle_from_global)
            figures[f"{frame_name}: {caption}, from above"] = draw_box_top_view(predicted, ground_truth)
        with suppress(UserError, OSError):  # scoring needs only a dataset's tables, so its images may be absent
            sample = source.load(clip_index, [middle_key[1]], _IMAGE_SIZE, ())
            images = sample.images[0].movedim(1, -1).numpy()
            figures[f"{frame_name}: {caption}"] = draw_boxes_on_images(
                images, sample.camera, sample.vehicle_from_camera, predicted, ground_truth
            )
    return figures
