"""The anchored update: fit Gaussians to a keyframe's colour and depth while their centres stay where SLAM put them."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Int64

from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.kernels import Fitting, fit_gaussians
from scene4d.utils.errors import UserError
from scene4d.utils.jit import jit

_MIN_SCALE_SPACINGS = 0.1  # in units of the map's spacing
_MAX_SCALE_SPACINGS = 8.0


@dataclass
class AnchoredUpdate:
    """Every `every` keyframes, `steps` of Adam on the Gaussians that the newest observes, at 1 / `shrink` its size."""

    steps: int = 2
    every: int = 10
    shrink: int = 2
    depth_weight: float = 1.0  # the paper's beta
    anchored: bool = True  # False optimises the centres too, for the paper's ablation

    def __post_init__(self) -> None:
        for name, value, minimum in (("steps", self.steps, 0), ("every", self.every, 1), ("shrink", self.shrink, 1)):
            if not isinstance(value, int) or value < minimum:
                raise UserError(f"mapper.update.{name} must be an integer >= {minimum}, got {value!r}.")

    def make_fit_settings(self, spacing: float) -> Fitting:
        """Return the optimiser's settings for a map of that `spacing`, in metres."""
        # For means, rotations, scales, opacities and colours.
        learning_rates = (0.0 if self.anchored else 0.1, 0.03, 0.1, 0.3, 0.02)
        return Fitting(self.steps, learning_rates, self.depth_weight, unit=spacing, betas=(0.8, 0.99), eps=1e-4)

    def optimise_gaussians(
        self, scene_map: SceneMap, observed_indices: Int64[np.ndarray, " points"], device: torch.device
    ) -> None:
        """Fit the Gaussians at `observed_indices`, which may repeat, to the newest keyframe if an update is due."""
        if self.steps < 1 or (len(scene_map.keyframes) - 1) % self.every:
            return
        keyframe = scene_map.keyframes[-1]
        is_observed = np.zeros(scene_map.buffer.count, bool)
        is_observed[observed_indices] = True
        indices = is_observed.nonzero()[0]
        camera_from_anchors = np.linalg.inv(keyframe.world_from_camera) @ scene_map.world_from_cameras
        initial = scene_map.gaussians.take(torch.from_numpy(indices)).transform_from_anchors(camera_from_anchors)

        height, width = keyframe.depth_uint16.shape
        camera = keyframe.camera.resize(max(width // self.shrink, 1), max(height // self.shrink, 1))
        image = torch.from_numpy(keyframe.decode_image(camera)).to(device) / 255
        depth = torch.from_numpy(keyframe.depth).to(device)
        depth = F.interpolate(depth[None, None], image.shape[:2], mode="nearest-exact")[0, 0]
        means, rotations, scales, opacities, colours = fit_gaussians(
            initial.means.to(device),
            initial.rotations.to(device),
            initial.scales.to(device),
            initial.opacities.to(device),
            initial.colours.to(device),
            camera,
            image,
            depth,
            self.make_fit_settings(scene_map.spacing),
        )

        fitted = initial.replace(
            means=initial.means if self.anchored else means.cpu(), rotations=F.normalize(rotations, dim=1).cpu()
        )
        fitted = fitted.transform_from_anchors(np.linalg.inv(camera_from_anchors))  # back into the anchors' frames
        scales = scales.clamp(_MIN_SCALE_SPACINGS * scene_map.spacing, _MAX_SCALE_SPACINGS * scene_map.spacing)
        columns = scene_map.buffer.columns
        updates = [
            (columns.rotations, fitted.rotations),
            (columns.scales, scales),
            (columns.opacities, opacities),
            (columns.colours, colours.clamp(0, 1)),
        ]
        if not self.anchored:
            updates.append((columns.means, fitted.means))
        for column, values in updates:
            _scatter_rows(column.reshape(len(column), -1), indices, values.cpu().numpy().ravel())


@jit(nogil=True)
def _scatter_rows(target: np.ndarray, indices: np.ndarray, flat_values: np.ndarray) -> None:
    """Compute `target[indices] = values`, which NumPy does slowly for short rows."""
    for row in range(len(indices)):
        for column in range(target.shape[1]):
            target[indices[row], column] = flat_values[row * target.shape[1] + column]
