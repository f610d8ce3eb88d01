"""Self-calibration of a vehicle's camera, by bundle adjustment of short segments that share one lens.

Two views constrain the focal length too weakly when the camera moves along its axis, so each segment has several.
Pixel coordinates are measured from the image centre, which is taken as the principal point, in image widths.
"""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from jaxtyping import Bool, Float64
from scipy.spatial.transform import Rotation

PRIOR_FOCAL_LENGTH = 0.7  # image widths: a horizontal field of view of 71 degrees
_PRIOR_STD = np.array([0.4, 0.5])  # of the log focal length and the distortion
_FIXED_STD = 1e-6
_MAX_DISTORTED_COST_RATIO = 0.92
_MIN_ROTATION_FLOW = 0.025  # image widths over a segment: about 2 degrees of yaw or pitch
_MIN_TURNING_SEGMENT_COUNT = 2

_PIXELS_PER_WIDTH = 640  # residuals have unit variance at this resolution
_MIN_FLOW_PX = 1.5  # a slower track may lie on the bonnet or on an overlay
_MIN_TRACK_COUNT = 60
_MAX_INITIAL_BASELINE = 4  # frames
_MAX_INITIAL_INVERSE_DEPTH = 8.0
_INITIAL_TRANSLATION = 0.1
_CAUCHY_SCALE_PX = 0.3  # the last of a decreasing sequence
_POSE_ONLY_ITERATIONS = 5
_ITERATIONS = 18
_MAX_LENS_STEP = 0.15
_POSE_DAMPING = 100.0  # also fixes the scale of each segment
_INVERSE_DEPTH_DAMPING = 0.1
_FINITE_DIFFERENCE_STEP = 1e-6
_BOOTSTRAP_COUNT = 200

Tracks = Float64[np.ndarray, "segments frames points 2"]


@dataclass(frozen=True)
class LensEstimate:
    """A lens in the division model: the pixel p shows the ray p / (1 - distortion |p|^2) / focal_length.

    Attributes:
        focal_length: In image widths.
        distortion: Positive for barrel distortion.
        relative_std: Of the focal length.
        travel_directions: [segments, 3] unit vectors, each in the frame of its segment's first image.
    """

    focal_length: float
    distortion: float
    relative_std: float
    travel_directions: Float64[np.ndarray, "segments 3"]


@dataclass(frozen=True)
class _Bundle:
    """Each point is an inverse depth along its ray in the segment's first frame."""

    tracks: Tracks
    is_observed: Bool[np.ndarray, "segments later_frames points"]
    # later_from_first as a rotation vector and a translation. Their x and y are multiplied by the focal length, so
    # that a change of the focal length alone leaves the flow at the image centre as it is.
    poses: Float64[np.ndarray, "segments later_frames 6"]
    inverse_depths: Float64[np.ndarray, "segments points"]
    lens: Float64[np.ndarray, "2"]  # the log focal length and the distortion

    def select_segments(self, mask: Bool[np.ndarray, "segments"]) -> "_Bundle":
        """Return the bundle of some segments."""
        return _Bundle(
            self.tracks[mask], self.is_observed[mask], self.poses[mask], self.inverse_depths[mask], self.lens
        )

    def get_motions(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the [segments, later_frames] rotation matrices and translations."""
        axis_scales = np.exp([-self.lens[0], -self.lens[0], 0])
        rotations = Rotation.from_rotvec((self.poses[..., :3] * axis_scales).reshape(-1, 3)).as_matrix()
        return rotations.reshape(*self.poses.shape[:2], 3, 3), self.poses[..., 3:] * axis_scales

    def compute_residuals(self) -> Float64[np.ndarray, "segments later_frames points 2"]:
        """Return the reprojection errors in pixels, or 0 where a point is not observed."""
        focal_length = np.exp(self.lens[0])
        compressions = np.maximum(1 - self.lens[1] * (self.tracks**2).sum(-1, keepdims=True), 0.1)
        pixels = self.tracks / compressions
        rays = np.concatenate([pixels[:, :1] / focal_length, np.ones_like(pixels[:, :1, :, :1])], -1)
        rotations, translations = self.get_motions()
        points = rays @ rotations.swapaxes(-1, -2) + self.inverse_depths[:, None, :, None] * translations[:, :, None]
        errors = focal_length * points[..., :2] / np.maximum(points[..., 2:], 0.05) - pixels[:, 1:]
        # Back to distorted pixels, by the radial derivative. Otherwise a lens that shrinks the image would fit best.
        errors *= compressions[:, 1:] ** 2 / (2 - compressions[:, 1:])
        return errors * _PIXELS_PER_WIDTH * self.is_observed[..., None]

    def compute_cost(self) -> float:
        """Return the sum of the Cauchy losses."""
        return float(np.log1p((self.compute_residuals() ** 2).sum(-1) / _CAUCHY_SCALE_PX**2).sum())

    def compute_jacobian(self, name: str, direction: np.ndarray | float, residuals: np.ndarray) -> np.ndarray:
        """Return the derivative of `residuals` when all rows of the field `name` move along `direction`."""
        moved = replace(self, **{name: getattr(self, name) + _FINITE_DIFFERENCE_STEP * direction})
        return (moved.compute_residuals() - residuals) / _FINITE_DIFFERENCE_STEP


def estimate_lens(tracks: Tracks, known_focal_length: float | None = None) -> LensEstimate:
    """Return the most probable lens, which is the prior's if the camera does not move.

    Args:
        tracks: From the image centre, in image widths. Every track starts in its segment's first frame, and is NaN
            after its end.
        known_focal_length: Of a pinhole camera, in image widths. Only the travel directions are then estimated.
    """
    focal_length = known_focal_length or PRIOR_FOCAL_LENGTH
    relative_std = 0.0 if known_focal_length else float(_PRIOR_STD[0])
    bundle = _initialise_bundle(tracks, np.array([np.log(focal_length), 0]))
    if bundle is None:
        return LensEstimate(focal_length, 0.0, relative_std, np.zeros((0, 3)))
    if not known_focal_length:
        lens, relative_std = _fit_lens(bundle)
        bundle = replace(bundle, lens=lens)
    rotations, translations = bundle.get_motions()
    positions = -np.einsum("sji,sj->si", rotations[:, 0], translations[:, 0])
    directions = positions / np.linalg.norm(positions, axis=1, keepdims=True)
    return LensEstimate(float(np.exp(bundle.lens[0])), float(bundle.lens[1]), relative_std, directions)


def _fit_lens(bundle: _Bundle) -> tuple[Float64[np.ndarray, "2"], float]:
    """Return the lens, with distortion only if that fits clearly better, and the uncertainty of its focal length."""
    # Motion along the axis constrains neither parameter, while the drift of its tracks looks like barrel distortion.
    is_turning = np.linalg.norm(bundle.poses[:, -1, :2], axis=1) > _MIN_ROTATION_FLOW
    has_turns = is_turning.sum() >= _MIN_TURNING_SEGMENT_COUNT
    if has_turns:
        bundle = bundle.select_segments(is_turning)
    pinhole, pinhole_std = _run_bundle_adjustment(bundle, np.array([_PRIOR_STD[0], _FIXED_STD]))
    distorted, distorted_std = _run_bundle_adjustment(bundle, _PRIOR_STD)
    if distorted.lens[1] > 0 and distorted.compute_cost() < _MAX_DISTORTED_COST_RATIO * pinhole.compute_cost():
        return (distorted.lens, distorted_std) if has_turns else (bundle.lens, float(_PRIOR_STD[0]))
    return pinhole.lens * [1, 0], pinhole_std


def _initialise_bundle(tracks: Tracks, lens: Float64[np.ndarray, "2"]) -> _Bundle | None:
    """Start each segment that has enough moving tracks at the constant velocity of one essential matrix."""
    flows_px = _PIXELS_PER_WIDTH * np.nan_to_num(np.linalg.norm(tracks[:, 1:] - tracks[:, :1], axis=-1))
    is_observed = np.isfinite(tracks[:, 1:, :, 0])
    is_long = is_observed.sum(1) >= 2
    is_moving = is_long & (flows_px.max(1, initial=0) > _MIN_FLOW_PX)
    is_moving &= 2 * is_moving.sum(1, keepdims=True) > is_long.sum(1, keepdims=True)  # else only the traffic moves
    is_observed &= is_moving[:, None]
    focal_length = np.exp(lens[0])
    axis_scales = np.tile([focal_length, focal_length, 1], 2)
    poses_by_segment = {}
    for segment, masks in enumerate(is_observed):
        baseline = min(int((masks.sum(1) >= _MIN_TRACK_COUNT).sum()), _MAX_INITIAL_BASELINE)
        if not baseline:
            continue
        rays = tracks[segment, [0, baseline]][:, masks[baseline - 1]] / focal_length
        threshold = 1 / (_PIXELS_PER_WIDTH * focal_length)
        essential, inliers = cv2.findEssentialMat(*rays, np.eye(3), cv2.USAC_ACCURATE, 0.999, threshold)
        if essential is not None:
            rotation, direction = cv2.recoverPose(essential[:3], *rays, np.eye(3), distanceThresh=1e4, mask=inliers)[
                1:3
            ]
            motion = np.append(Rotation.from_matrix(rotation).as_rotvec(), _INITIAL_TRANSLATION * direction)
            poses_by_segment[segment] = np.outer(np.arange(1, len(masks) + 1) / baseline, motion * axis_scales)
    if not poses_by_segment:
        return None
    segments = list(poses_by_segment)
    poses = np.array(list(poses_by_segment.values()))
    inverse_depths = np.zeros((len(segments), tracks.shape[2]))
    bundle = _Bundle(np.nan_to_num(tracks[segments]), is_observed[segments], poses, inverse_depths, lens)
    for _ in range(3):  # triangulation, by Gauss-Newton on each inverse depth alone
        residuals = bundle.compute_residuals()
        jacobian = bundle.compute_jacobian("inverse_depths", 1.0, residuals)
        steps = -(jacobian * residuals).sum((1, 3)) / ((jacobian**2).sum((1, 3)) + 1)
        bundle = replace(bundle, inverse_depths=np.clip(bundle.inverse_depths + steps, 0, _MAX_INITIAL_INVERSE_DEPTH))
    return bundle


def _run_bundle_adjustment(bundle: _Bundle, prior_std: Float64[np.ndarray, "2"]) -> tuple[_Bundle, float]:
    """Return the result and the relative uncertainty of its focal length. The prior's mean is `bundle.lens`."""
    prior_mean = bundle.lens
    prior_hessian = np.diag(prior_std**-2)
    for iteration in range(_ITERATIONS):
        cauchy_scale_px = max(4 * 0.7**iteration, _CAUCHY_SCALE_PX)
        hessian, gradient, coupling, point_hessian, point_gradient = _build_normal_equations(bundle, cauchy_scale_px)
        # Schur complements: first the points are eliminated, and then each segment's poses.
        hessian -= (coupling / point_hessian[..., None]).swapaxes(1, 2) @ coupling
        gradient -= (coupling * (point_gradient / point_hessian)[..., None]).sum(1)
        pose_hessian = hessian[:, :-2, :-2] + _POSE_DAMPING * np.eye(hessian.shape[1] - 2)
        solved = np.linalg.solve(pose_hessian, np.concatenate([hessian[:, :-2, -2:], gradient[:, :-2, None]], -1))
        reduced = np.concatenate([hessian[:, -2:, -2:], gradient[:, -2:, None]], -1) - hessian[:, -2:, :-2] @ solved
        prior = np.c_[prior_hessian, prior_hessian @ (bundle.lens - prior_mean)]

        lens_step = _solve_lens_step(reduced.sum(0) + prior) * (iteration >= _POSE_ONLY_ITERATIONS)
        lens_step /= max(np.abs(lens_step).max() / _MAX_LENS_STEP, 1)
        pose_steps = -solved @ np.append(lens_step, 1)
        steps = np.c_[pose_steps, np.tile(lens_step, (len(pose_steps), 1))]
        point_steps = -(point_gradient + (coupling * steps[:, None]).sum(-1)) / point_hessian
        bundle = replace(
            bundle,
            poses=bundle.poses + pose_steps.reshape(bundle.poses.shape),
            inverse_depths=np.maximum(bundle.inverse_depths + point_steps, 0),
            lens=bundle.lens + lens_step,
        )
    # The posterior misses what the model omits, such as moving objects. A bootstrap over the segments shows that.
    posterior_std = np.sqrt(np.linalg.inv((reduced.sum(0) + prior)[:, :2])[0, 0])
    counts = np.random.default_rng(0).multinomial(
        len(reduced), np.full(len(reduced), 1 / len(reduced)), _BOOTSTRAP_COUNT
    )
    bootstrap_std = _solve_lens_step(np.tensordot(counts, reduced, 1) + prior)[:, 0].std()
    return bundle, float(max(posterior_std, bootstrap_std))


def _solve_lens_step(system: Float64[np.ndarray, "*batch 2 3"]) -> Float64[np.ndarray, "*batch 2"]:
    """`system` is the Hessian with the gradient as its last column."""
    return -np.linalg.solve(system[..., :2], system[..., 2:])[..., 0]


def _build_normal_equations(bundle: _Bundle, cauchy_scale_px: float) -> tuple[np.ndarray, ...]:
    """Linearise each segment, whose p parameters are its poses and then the lens.

    Returns:
        hessian: [segments, p, p].
        gradient: [segments, p].
        coupling: [segments, points, p] between the inverse depths and the parameters.
        point_hessian: [segments, points], which is diagonal.
        point_gradient: [segments, points].
    """
    residuals = bundle.compute_residuals()
    root_weights = (1 + (residuals**2).sum(-1, keepdims=True) / cauchy_scale_px**2) ** -0.5
    columns = [bundle.compute_jacobian("poses", direction, residuals) for direction in np.eye(6)]
    columns += [bundle.compute_jacobian("lens", direction, residuals) for direction in np.eye(2)]
    jacobians = np.stack(columns, -1) * root_weights[..., None]
    point_jacobians = bundle.compute_jacobian("inverse_depths", 1.0, residuals) * root_weights
    residuals = residuals * root_weights

    segment_count, frame_count, point_count, _ = residuals.shape
    parameter_count = 6 * frame_count + 2
    hessian = np.zeros((segment_count, parameter_count, parameter_count))
    gradient = np.zeros((segment_count, parameter_count))
    coupling = np.zeros((segment_count, point_count, parameter_count))
    for frame in range(frame_count):
        indices = np.r_[6 * frame : 6 * frame + 6, -2, -1]
        rows = jacobians[:, frame].reshape(segment_count, -1, len(indices))
        hessian[:, indices[:, None], indices] += rows.swapaxes(1, 2) @ rows
        gradient[:, indices] += (residuals[:, frame].reshape(segment_count, 1, -1) @ rows)[:, 0]
        coupling[:, :, indices] += np.einsum("snck,snc->snk", jacobians[:, frame], point_jacobians[:, frame])
    point_hessian = (point_jacobians**2).sum((1, 3)) + _INVERSE_DEPTH_DAMPING
    return hessian, gradient, coupling, point_hessian, (point_jacobians * residuals).sum((1, 3))
