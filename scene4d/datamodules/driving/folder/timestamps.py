"""Timestamps in file names and tables, and the check that every sensor's are on the reference camera's clock."""

from collections.abc import Sequence
from decimal import Decimal, InvalidOperation
from pathlib import Path

import numpy as np
from jaxtyping import Float64, Int64

from scene4d.datamodules.driving.folder.rig import RigFile
from scene4d.datamodules.driving.frame_association import DEFAULT_PERIOD_US, MAX_FRAME_OFFSET_US, compute_period
from scene4d.io.trajectory import find_nearest_times
from scene4d.utils.errors import UserError

_MAX_TIME_US = 2**53  # about 285 years; float64 is exact up to here
_MIN_PERIOD_US = 900
_MAX_TYPICAL_PERIOD_US = 2_500_000
_MAX_DEFAULT_UNIT_PERIOD_US = 5_000_000  # without an explicit time_unit
_MAX_PERIOD_US = 60_000_000


class FileStream:
    """The files in `directory` that have one of `suffixes`, sorted by the times in their names.

    Args:
        directory: It need not exist.
        suffixes: In lower case.
        rig: Gives the unit of the times.
        frame_times_us: The reference camera's times, or None for the reference camera itself.
    """

    def __init__(
        self,
        directory: Path,
        suffixes: tuple[str, ...],
        rig: RigFile,
        frame_times_us: Int64[np.ndarray, "frames"] | None = None,
    ) -> None:
        paths = [path for path in directory.glob("[!.]*") if path.suffix.lower() in suffixes]
        times = [parse_time(path.stem, path) for path in paths]
        if frame_times_us is None:
            _validate_frame_period(times, rig, directory)
        else:
            validate_clock(np.array(times, np.float64), rig, frame_times_us, directory)
        times_us = convert_to_microseconds(times, rig, directory)
        order = times_us.argsort()
        self.directory = directory
        self.times_us = times_us[order]
        self._names = np.array([path.name for path in paths], str)[order]
        if len(duplicates := np.flatnonzero(np.diff(self.times_us) == 0)):
            first_path = self.get_path(duplicates[0])
            raise UserError(f"{first_path} and {self.get_path(duplicates[0] + 1)} have the same time.")

    def __len__(self) -> int:
        return len(self.times_us)

    def get_path(self, index: int) -> Path:
        """Return the path of the file at `times_us[index]`."""
        return self.directory / self._names[index]

    def list_paths(self) -> list[Path]:
        """Return every path, in order of time."""
        return [self.directory / name for name in self._names]

    def find_nearest(self, time_us: int, tolerance_us: float) -> int | None:
        """Return the index of the file nearest to `time_us`, or None if none is within `tolerance_us`."""
        (index,) = find_nearest_times(self.times_us, np.array([time_us]), tolerance_us)
        return int(index) if index >= 0 else None

    def retain(self, mask: np.ndarray) -> None:
        """Drop the files for which the boolean `mask` is False."""
        self.times_us = self.times_us[mask]
        self._names = self._names[mask]


def parse_time(text: str, location: object) -> Decimal:
    """Parse a timestamp exactly. `location` starts the error message."""
    try:
        time = Decimal(text)
    except InvalidOperation:
        time = Decimal("NaN")
    if not time.is_finite() or abs(time.adjusted()) > 30:
        raise UserError(f"{location}: '{text}' is not a time, such as 12.5 or 1533151603547590.")
    return time


def convert_to_microseconds(times: Sequence[Decimal], rig: RigFile, location: object) -> Int64[np.ndarray, "n"]:
    """Convert from `rig.time_unit`. `location` starts the error message."""
    scale = Decimal(rig.microseconds_per_unit[rig.time_unit])
    times_us = [round(time * scale) for time in times]
    if max(map(abs, times_us), default=0) > _MAX_TIME_US:
        raise UserError(
            f"{location}: the time {max(times, key=abs)} is out of range with time_unit: {rig.time_unit}. "
            f"Set time_unit in {rig.path}."
        )
    return np.array(times_us, np.int64)


def validate_clock(
    times: Float64[np.ndarray, "n"], rig: RigFile, frame_times_us: Int64[np.ndarray, "frames"], location: object
) -> None:
    """Check that `times`, in `rig.time_unit`, have the unit and the origin of the reference camera's.

    Raises:
        UserError: They do not overlap the frames, or another unit fits better. The message names that unit.
    """
    if not len(times):
        return
    times = np.unique(times)
    times_us = times * float(rig.microseconds_per_unit[rig.time_unit])
    tolerance_us = max(compute_period(frame_times_us), MAX_FRAME_OFFSET_US)
    overlaps = times_us[0] <= frame_times_us[-1] + tolerance_us and times_us[-1] >= frame_times_us[0] - tolerance_us
    if overlaps and _MIN_PERIOD_US <= compute_period(times_us) <= _MAX_TYPICAL_PERIOD_US:
        return

    def count_matched_frames(unit: str) -> int:
        indices = find_nearest_times(frame_times_us, times * float(rig.microseconds_per_unit[unit]), tolerance_us)
        return len(np.unique(indices[indices >= 0]))

    # In too small a unit all times collapse onto zero, which matches one frame of a clip that starts there.
    min_match_count = max(2 * count_matched_frames(rig.time_unit), min(2, len(times), len(frame_times_us)))
    best_unit = max(rig.microseconds_per_unit, key=count_matched_frames)
    has_typical_period = compute_period(times * float(rig.microseconds_per_unit[best_unit])) >= _MIN_PERIOD_US
    if count_matched_frames(best_unit) >= min_match_count and has_typical_period:
        raise UserError(
            f"The times of {location} match the images only if read as {best_unit}, but time_unit is {rig.time_unit} "
            f"({rig.path}). All times of a clip must be in that one unit."
        )
    if not overlaps:
        raise UserError(
            f"The times of {location} span {times_us[0] / 1e6:.3f} to {times_us[-1] / 1e6:.3f} s, but the images span "
            f"{frame_times_us[0] / 1e6:.3f} to {frame_times_us[-1] / 1e6:.3f} s. All sensors' clocks must agree."
        )


def _validate_frame_period(times: Sequence[Decimal], rig: RigFile, directory: Path) -> None:
    if len(set(times)) < 2:
        return
    period = float(np.median(np.diff(np.array([time - times[0] for time in sorted(set(times))], np.float64))))
    periods_us = {unit: period * float(scale) for unit, scale in rig.microseconds_per_unit.items()}
    max_period_us = _MAX_PERIOD_US if rig.is_time_unit_explicit else _MAX_DEFAULT_UNIT_PERIOD_US
    if _MIN_PERIOD_US <= periods_us[rig.time_unit] <= max_period_us:
        return
    best_unit = min(periods_us, key=lambda unit: abs(np.log(periods_us[unit] / DEFAULT_PERIOD_US)))
    raise UserError(
        f"The images in {directory} are {periods_us[rig.time_unit] / 1e6:g} s apart with time_unit: {rig.time_unit}. "
        f"Set time_unit in {rig.path}; time_unit: {best_unit} gives {periods_us[best_unit] / 1e6:g} s."
    )
