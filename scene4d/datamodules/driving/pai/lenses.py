"""Conversion of the dataset's two kinds of intrinsics to f-theta cameras."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float64

from scene4d.geometry.cameras import Camera
from scene4d.utils.errors import UserError, import_extra, make_unknown_choice_error

_PARAMETER_CLASSES = {
    "ftheta": "FThetaCameraModelParameters",
    "opencv-fisheye": "OpenCVFisheyeCameraModelParameters",
    "opencv-pinhole": "OpenCVPinholeCameraModelParameters",
}
_DEGREE = 6  # of `Camera`'s f-theta polynomial
_GRID_SIZE = 21
_FIT_ITERATIONS = 4
_MAX_ANGLE = np.pi / 2
_PRIOR_ANGLE_COUNT = 16
_PRIOR_WEIGHT = 1e-3
_MAX_ERROR_WIDTHS = 0.01


def convert_raw_lens(lens: Any) -> Camera:
    """Convert a `physical_ai_av` f-theta model, exactly."""
    _, focal_length, *higher_coefficients = lens.th2r.coef
    distortion = np.pad(higher_coefficients, (0, _DEGREE - 1 - len(higher_coefficients))) / focal_length
    intrinsics = [focal_length, focal_length, *lens.principal_point]
    return Camera(torch.tensor(intrinsics).float(), torch.tensor(distortion).float(), lens.width, lens.height, "ftheta")


def convert_offline_lens(model_type: str, parameters: dict[str, Any], name: str) -> Camera:
    """Fit an f-theta camera to an NCore camera model, over its whole image.

    NCore's model may be defined by its backward polynomial, and may have a linear term and a windshield model.

    Args:
        model_type: The column `model_type` of `camera_intrinsics.offline`.
        parameters: Its column `model_parameters`, parsed.
        name: Identifies the camera in error messages.
    """
    if model_type not in _PARAMETER_CLASSES:
        raise make_unknown_choice_error(f"model_type of {name}", model_type, _PARAMETER_CLASSES)
    parameter_class = getattr(import_extra("ncore.data", "pai"), _PARAMETER_CLASSES[model_type])
    model = import_extra("ncore.sensors", "pai").camera_model_from_parameters(
        parameter_class.from_dict(parameters), device="cpu", dtype=torch.float64
    )
    width, height = (int(side) for side in parameters["resolution"])
    x, y = np.meshgrid(np.linspace(0, width - 1, _GRID_SIZE), np.linspace(0, height - 1, _GRID_SIZE))
    pixels = np.stack([x.ravel(), y.ravel()], -1)
    rays = model.image_points_to_camera_rays(torch.from_numpy(pixels + 0.5)).numpy()  # NCore's origin is a corner
    is_in_front = rays[:, 2] > 0
    intrinsics, distortion, max_error = _fit_ftheta(rays[is_in_front], pixels[is_in_front])
    if not max_error <= _MAX_ERROR_WIDTHS * width:
        raise UserError(f"No f-theta lens fits the offline intrinsics of {name}: the error is {max_error:.1f} pixels.")
    return Camera(torch.tensor(intrinsics).float(), torch.tensor(distortion).float(), width, height, "ftheta")


def _fit_ftheta(
    rays: Float64[np.ndarray, "n 3"], pixels: Float64[np.ndarray, "n 2"]
) -> tuple[list[float], Float64[np.ndarray, "5"], float]:
    """Fit pixel = centre + (1, aspect) * direction * sum_k a_k angle^k, by alternating linear least squares.

    Returns:
        (fx, fy, cx, cy), the distortion coefficients, and the largest error in pixels.
    """
    off_axis = np.linalg.norm(rays[:, :2], axis=1)
    angles = np.arctan2(off_axis, rays[:, 2])
    directions = rays[:, :2] / np.maximum(off_axis, 1e-12)[:, None]
    exponents = np.arange(1, _DEGREE + 1)
    powers = angles[:, None] ** exponents
    # Beyond the image, a weak prior continues the radius linearly. Otherwise the polynomial of a narrow lens could
    # fold back, and project points from outside the field of view into the image.
    prior_angles = np.linspace(angles.max(), _MAX_ANGLE, _PRIOR_ANGLE_COUNT)
    prior_design = _PRIOR_WEIGHT * np.c_[prior_angles[:, None] ** exponents, np.zeros((_PRIOR_ANGLE_COUNT, 2))]
    edge_radius = np.linalg.norm(pixels[angles.argmax()] - pixels[angles.argmin()])
    prior_targets = _PRIOR_WEIGHT * edge_radius * prior_angles / angles.max()

    aspect = 1.0
    for _ in range(_FIT_ITERATIONS):
        x_design = np.c_[directions[:, :1] * powers, np.ones(len(rays)), np.zeros(len(rays))]
        y_design = np.c_[aspect * directions[:, 1:] * powers, np.zeros(len(rays)), np.ones(len(rays))]
        design = np.concatenate([x_design, y_design, prior_design])
        solution = np.linalg.lstsq(design, np.r_[pixels[:, 0], pixels[:, 1], prior_targets], rcond=None)[0]
        offsets = directions * (powers @ solution[:_DEGREE])[:, None]
        scales = ((pixels - solution[_DEGREE:]) * offsets).sum(0) / (offsets**2).sum(0)
        aspect = scales[1] / scales[0]
    errors = np.linalg.norm(solution[_DEGREE:] + scales * offsets - pixels, axis=1)
    intrinsics = [*(scales * solution[0]), *solution[_DEGREE:]]
    return intrinsics, solution[1:_DEGREE] / solution[0], float(errors.max())
