"""`scene4d score`: the metrics of another system's detections, tracks, occupancy or depth."""

from pathlib import Path
from typing import Any

from scene4d.datamodules.driving.source import DrivingSource
from scene4d.experiments.config.unused_keys import validate_keys_are_default
from scene4d.experiments.dense_submissions import score_directory
from scene4d.experiments.sources import make_source
from scene4d.experiments.specs.score import ScoreConfig
from scene4d.io.files import write_metrics
from scene4d.io.submission import read_submission
from scene4d.io.waymo_submission import ARCHIVE_FILE_NAME, write_waymo_archive
from scene4d.report.console import print_metrics
from scene4d.report.page import FigureImage, write_report
from scene4d.report.submissions import draw_submission_figures
from scene4d.tracking.benchmark import match_submission, read_waymo_submission
from scene4d.utils.errors import UserError


def run(config: ScoreConfig, output_directory: Path) -> None:
    """Write `metrics.json` and `report.html`, and Waymo's upload archive if `waymo_submission` is filled in."""
    source = make_source(config.data)
    figures: dict[str, FigureImage] = {}
    if config.results.is_dir():
        validate_keys_are_default(config, "score", ["ranges", "waymo_submission"], "on depth maps or occupancy")
        metrics, protocol = score_directory(config.results, source, config.subset)
    else:
        metrics, protocol, figures = _score_boxes(config, source, output_directory)
    if not metrics and config.waymo_submission.account_name is None:
        raise UserError("This split has no ground truth to score against. Check data.split.")
    results = config.to_public_dict()["results"]
    protocol = source.protocol | protocol | {"results": results}
    write_metrics(output_directory, metrics, protocol)
    write_report(output_directory, f"Scores of {results}", metrics, protocol, figures)
    print_metrics(output_directory, metrics)


def _score_boxes(
    config: ScoreConfig, source: DrivingSource, output_directory: Path
) -> tuple[dict[str, float], dict[str, Any], dict[str, FigureImage]]:
    if config.results.suffix.lower() == ".bin":
        submission = read_waymo_submission(config.results, source, config.subset)
    else:
        submission = read_submission(config.results, source.spec)
    benchmark, boxes = match_submission(submission, source, config.subset, config.ranges)
    benchmark.validate_box_counts(boxes)
    if config.waymo_submission.account_name is not None:
        if benchmark.waymo is None:
            raise UserError("waymo_submission.account_name needs data=waymo, with its own three classes.")
        metadata = config.waymo_submission.model_dump(exclude_none=True)
        write_waymo_archive(output_directory / ARCHIVE_FILE_NAME, benchmark.waymo.iterate_submission(boxes), metadata)
        print(f"Upload:  {output_directory / ARCHIVE_FILE_NAME}")
    metrics = benchmark.compute_metrics(submission.kind, boxes)
    figures = draw_submission_figures(source, benchmark, submission.kind, boxes)
    return metrics, benchmark.get_protocol(submission.kind), figures
