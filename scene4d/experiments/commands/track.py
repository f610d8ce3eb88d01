"""`scene4d track`: link the boxes of a detection submission into tracks."""

import logging
from pathlib import Path

import torch

from scene4d.experiments.config.instantiate import instantiate_target
from scene4d.experiments.sources import make_source
from scene4d.experiments.specs.track import TrackConfig
from scene4d.io.files import write_metrics
from scene4d.io.submission import read_submission
from scene4d.report.console import print_metrics
from scene4d.report.page import write_report
from scene4d.report.submissions import draw_submission_figures
from scene4d.tracking.benchmark import SUBMISSION_FILE_NAMES, match_submission
from scene4d.utils.errors import UserError

logger = logging.getLogger(__name__)


def run(config: TrackConfig, output_directory: Path) -> None:
    """Write `tracks.json`, `metrics.json` and `report.html`."""
    tracker = instantiate_target(config.tracker)
    source = make_source(config.data)
    submission = read_submission(config.results, source.spec)
    if submission.kind != "detection":
        raise UserError(f"{config.results} already holds tracks. `scene4d score` scores them.")
    benchmark, detections = match_submission(submission, source, config.subset)
    tracks = benchmark.track_detections(detections, tracker)
    benchmark.write_submission(
        output_directory / SUBMISSION_FILE_NAMES["tracking"], "tracking", tracks, submission.meta
    )

    track_ids_by_clip = [
        torch.cat([tracks[key].track for key in keys]) for keys in benchmark.group_keys_by_clip().values()
    ]
    track_count = sum(len(track_ids.unique()) for track_ids in track_ids_by_clip)
    if not track_count:
        logger.warning(
            "No track has tracker.min_boxes=%s boxes with a score of at least tracker.min_score=%s.",
            tracker.min_boxes,
            tracker.min_score,
        )
    metrics = benchmark.compute_metrics("tracking", tracks) | {"tracking/tracks": track_count}
    protocol = source.protocol | benchmark.get_protocol("tracking")
    protocol["results"] = config.to_public_dict()["results"]
    protocol["tracker"] = vars(tracker)
    protocol["future_frames"] = True  # the tracker is offline
    write_metrics(output_directory, metrics, protocol)
    figures = draw_submission_figures(source, benchmark, "tracking", tracks)
    write_report(output_directory, "Tracking", metrics, protocol, figures)
    print_metrics(output_directory, metrics)
