"""What went wrong in a run, or limits its metrics, as sentences for the top of its report."""

import itertools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from scene4d.utils.secrets import redact_secrets

_MAX_WARNING_COUNT = 20
_MAX_LISTED_RANGES = 12
_SENTENCES_BY_PROTOCOL_KEY = {
    "subset": "Only a part of the split was scored: {}.",
    "trained_on": "The model was trained on {}.",
    "unreadable": "Windows with unreadable files were skipped: {}",
    "not_scored": "Not scored: {}.",
    "overlaps_aligned_by_poses": "{} window overlaps had too little depth, and were aligned by their poses alone.",
    "input checks": "Input checks: {}.",
}


class _WarningCollector(logging.Handler):
    """Keeps the first distinct warnings, with secrets redacted."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        message = redact_secrets(record.getMessage())
        if len(self.messages) < _MAX_WARNING_COUNT and message not in self.messages:
            self.messages.append(message)


@contextmanager
def collect_warnings() -> Iterator[None]:
    """Within the block, `list_problems` includes the warnings that the package has logged so far, on any thread."""
    collector = _WarningCollector()
    package_logger = logging.getLogger("scene4d")
    package_logger.addHandler(collector)
    try:
        yield
    finally:
        package_logger.removeHandler(collector)


def list_problems(metrics: Mapping[str, float], protocol: Mapping[str, Any]) -> list[str]:
    """Return the problems that a run's metrics and protocol record, then its logged warnings."""
    problems = []
    if untracked_indices := protocol.get("untracked frames"):
        problems.append(describe_untracked_frames(untracked_indices, protocol["frames"]))
    elif (tracked_fraction := metrics.get("trajectory/tracked", 1)) < 1:
        problems.append(f"{1 - tracked_fraction:.1%} of the frames were not tracked.")
    if failed_count := metrics.get("scenes/failed"):
        scene_count = failed_count + metrics["scenes/mapped"]
        problems.append(f"{failed_count:g} of {scene_count:g} scenes failed, and are not in the headline scores.")
    if undefined_keys := [key for key, value in metrics.items() if math.isnan(value) and key.count("/") <= 1]:
        problems.append(f"These metrics are not numbers: {', '.join(undefined_keys)}.")
    if "box_subset" in protocol and "subset" not in protocol:
        problems.append(f"Boxes were scored on {protocol['box_subset']}.")
    for key, sentence in _SENTENCES_BY_PROTOCOL_KEY.items():
        if value := protocol.get(key):
            problems.append(sentence.format("; ".join(value) if isinstance(value, list) else value))
    for handler in logging.getLogger("scene4d").handlers:
        if isinstance(handler, _WarningCollector):
            problems += handler.messages
    return problems


def describe_untracked_frames(untracked_indices: Sequence[int], frame_count: int) -> str:
    """Return a sentence that lists the increasing `untracked_indices` as ranges."""
    runs = itertools.groupby(enumerate(untracked_indices), lambda pair: pair[1] - pair[0])
    index_runs = [[index for _, index in run] for _, run in runs]
    ranges = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in index_runs]
    listing = ", ".join(ranges[:_MAX_LISTED_RANGES])
    if len(ranges) > _MAX_LISTED_RANGES:
        listing += ", and more that metrics.json lists"
    return f"{len(untracked_indices)} of {frame_count} frames were not tracked and are left out: {listing}."
