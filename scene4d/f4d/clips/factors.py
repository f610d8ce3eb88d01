"""Loop closures and GNSS fixes from a user's JSON file, as pose graph factors. docs/guides/clips.md has the format."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float64
from pydantic import Field, field_validator
from torch import Tensor

from scene4d.geometry.pose_graph import PoseGraphEdges, PositionPriors
from scene4d.geometry.se3_torch import invert_pose, make_pose, quaternion_to_rotation
from scene4d.io.files import read_json
from scene4d.utils.errors import UserError, make_unknown_choice_error
from scene4d.utils.validation import Schema, validate_data

_DEFAULT_LOOP_WEIGHT = 10  # a window's best edge has weight 1, but 15 edges span each step
_UNIT_NORM_TOLERANCE = 0.02
_TIME_TOLERANCE_S = 1e-3
# A degree is about 1e5 m. No model is wrong by a factor of 1000 about a drive of some length.
_MIN_DEGREES_RATIO = 1000
_MAX_LOOP_ERROR_M = 2.0
_MAX_DRIFT_RATIO = 0.3  # of the distance driven
_MIN_CHECKED_EXTENT_M = 5.0

Number = Annotated[float, Field(strict=True)]
PositiveNumber = Annotated[float, Field(strict=True, gt=0)]


class LoopClosure(Schema):
    """The reference camera's pose at frame `second`, in its own frame at frame `first`."""

    first: int
    second: int
    translation: tuple[Number, Number, Number]  # metres
    rotation: tuple[Number, Number, Number, Number]  # wxyz
    weight: PositiveNumber = _DEFAULT_LOOP_WEIGHT

    @field_validator("rotation")
    @classmethod
    def _validate_unit_norm(cls, rotation: tuple[float, ...]) -> tuple[float, ...]:
        if abs(math.hypot(*rotation) - 1) > _UNIT_NORM_TOLERANCE:
            raise ValueError("must be a unit quaternion (w, x, y, z)")
        return rotation


class GnssFix(Schema):
    """The reference camera's position in a metric frame with z up."""

    time: Number  # seconds on the dataset's clock
    position: tuple[Number, Number, Number]  # metres
    sigma: PositiveNumber | tuple[PositiveNumber, PositiveNumber, PositiveNumber]  # metres


class ClipMeasurements(Schema):
    """One clip's entry in the file."""

    loops: tuple[LoopClosure, ...] | None = None
    gnss: tuple[GnssFix, ...] | None = None


class _FactorsFile(Schema):
    version: Literal[1]
    clips: dict[str, ClipMeasurements]


@dataclass(frozen=True)
class ClipFactors:
    """One clip's measurements by timestamp index and clip time. `gnss_origin` has been subtracted from each prior."""

    loop_edges: PoseGraphEdges | None = None
    position_priors: PositionPriors | None = None
    gnss_origin: Float64[Tensor, "3"] | None = None


def read_factors(path: Path, clip_names: Collection[str]) -> dict[str, ClipMeasurements]:
    """Read the measurements by clip name. A name that is not in `clip_names` is refused."""
    clips = validate_data(_FactorsFile, read_json(path), path).clips
    if unknown_names := clips.keys() - set(clip_names):
        raise make_unknown_choice_error(f"clip in {path}:", min(unknown_names), clip_names)
    return clips


def make_clip_factors(
    measurements: ClipMeasurements | None, frames: Sequence[int], times_us: Sequence[int]
) -> ClipFactors:
    """Convert `measurements` for the predicted `frames` of a clip, whose exposure times are `times_us`.

    Fixes outside the clip's time are dropped, and the first of the others becomes the origin.
    """
    if measurements is None:
        return ClipFactors()
    loop_edges = _make_loop_edges(measurements.loops, frames) if measurements.loops else None
    if not measurements.gnss:
        return ClipFactors(loop_edges)
    priors = _make_position_priors(measurements.gnss, times_us)
    origin = priors.positions[0]
    return ClipFactors(loop_edges, priors.replace(positions=priors.positions - origin), origin)


def validate_position_priors(
    priors: PositionPriors, times: Float64[Tensor, "n"], predicted_positions: Float64[Tensor, "n 3"]
) -> None:
    """Refuse fixes that hardly move while the predicted trajectory does, as latitude and longitude in degrees do."""
    is_covered = (times >= priors.times.min()) & (times <= priors.times.max())
    if not is_covered.any():
        return
    predicted_extent = _compute_horizontal_extent(predicted_positions[is_covered])
    measured_extent = _compute_horizontal_extent(priors.positions)
    if predicted_extent > max(_MIN_CHECKED_EXTENT_M, _MIN_DEGREES_RATIO * measured_extent):
        raise UserError(
            f"The GNSS positions in factors_file span {measured_extent:.3g} while the vehicle moves about "
            f"{predicted_extent:.3g} m. Give them in metres, such as ENU or UTM, not as latitude and longitude."
        )


def find_suspect_loops(loops: PoseGraphEdges, world_from_reference: Float64[Tensor, "n 4 4"]) -> list[int]:
    """Return the loops that disagree with the predicted poses by more than the drift of the path between their ends."""
    positions = world_from_reference[:, :3, 3]
    distances = F.pad(positions.diff(dim=0).norm(dim=-1).cumsum(0), (1, 0))
    first_from_second = invert_pose(world_from_reference[loops.first]) @ world_from_reference[loops.second]
    errors = (first_from_second - loops.first_from_second)[:, :3, 3].norm(dim=-1)
    max_errors = _MAX_LOOP_ERROR_M + _MAX_DRIFT_RATIO * (distances[loops.second] - distances[loops.first]).abs()
    return (errors > max_errors).nonzero()[:, 0].tolist()


def _compute_horizontal_extent(positions: Tensor) -> float:
    return float((positions[:, :2].amax(0) - positions[:, :2].amin(0)).norm())


def _make_loop_edges(loops: Sequence[LoopClosure], frames: Sequence[int]) -> PoseGraphEdges:
    timestamp_indices = {frame: index for index, frame in enumerate(frames)}
    for loop in loops:
        if loop.first == loop.second:
            raise UserError(f"A loop in factors_file has first == second == {loop.first}.")
        if unknown_frames := {loop.first, loop.second} - timestamp_indices.keys():
            raise UserError(
                f"A loop in factors_file names frame {min(unknown_frames)}, which this run does not predict."
            )
    rotations = quaternion_to_rotation(torch.tensor([loop.rotation for loop in loops], dtype=torch.float64))
    translations = torch.tensor([loop.translation for loop in loops], dtype=torch.float64)
    return PoseGraphEdges(
        first=torch.tensor([timestamp_indices[loop.first] for loop in loops]),
        second=torch.tensor([timestamp_indices[loop.second] for loop in loops]),
        first_from_second=make_pose(rotations, translations),
        weight=torch.tensor([loop.weight for loop in loops], dtype=torch.float64),
    )


def _make_position_priors(fixes: Sequence[GnssFix], times_us: Sequence[int]) -> PositionPriors:
    start_time = times_us[0] / 1e6
    end_time = times_us[-1] / 1e6
    fixes = [fix for fix in fixes if start_time - _TIME_TOLERANCE_S < fix.time < end_time + _TIME_TOLERANCE_S]
    if len(fixes) < 2 or len(times_us) < 2:
        raise UserError(
            f"factors_file needs two GNSS fixes within the clip, from {start_time:.3f} s to {end_time:.3f} s on the "
            f"dataset's clock, and has {len(fixes)}."
        )
    return PositionPriors(
        times=torch.tensor([fix.time for fix in fixes], dtype=torch.float64) - start_time,
        positions=torch.tensor([fix.position for fix in fixes], dtype=torch.float64),
        sigmas=torch.stack([torch.tensor(fix.sigma, dtype=torch.float64).expand(3) for fix in fixes]),
    )
