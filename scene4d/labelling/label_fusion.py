"""Classes for static surfels, fused from the image masks of many views."""

import numpy as np
from jaxtyping import Float32, UInt8
from scipy.spatial import KDTree

from scene4d.io.driving import IGNORE_LABEL
from scene4d.labelling.camera_view import CameraView
from scene4d.labelling.classes import OccupancyClasses
from scene4d.labelling.depth import matches_depth_map
from scene4d.labelling.surfels import SurfelCloud

_PROPAGATION_RADIUS_M = 1.0  # within which a surfel that no camera saw takes its nearest neighbour's class


class LabelHistogram:
    """Class votes per surfel. A view votes for the surfels whose depth it confirms, weighted by inverse depth."""

    def __init__(self, surfels: SurfelCloud, classes: OccupancyClasses) -> None:
        self.surfels = surfels
        self.classes = classes
        self.votes = np.zeros((len(surfels.centres), len(classes.names)), np.float32)

    def add_view(
        self, view: CameraView, depth: Float32[np.ndarray, "h w"], semantics: UInt8[np.ndarray, "h w"]
    ) -> None:
        """Add the votes of one image. `depth` is z-depth in metres, and `semantics` indexes `IMAGE_CLASSES`."""
        surfel_indices, pixels, camera_points = view.project_points(self.surfels.centres)
        pixel_indices = view.compute_pixel_indices(pixels)
        class_indices = self.classes.by_image_class[semantics.ravel()[pixel_indices]]
        is_valid = matches_depth_map(camera_points[:, 2], depth.ravel()[pixel_indices])
        is_valid &= class_indices != IGNORE_LABEL
        self.votes[surfel_indices[is_valid], class_indices[is_valid]] += 1 / camera_points[is_valid, 2]

    def assign_labels(self) -> None:
        """Set the labels of the surfels that have none from their points or from a box."""
        has_votes = self.votes.any(1)
        if not has_votes.any():
            return
        voted_labels = self.votes[has_votes].argmax(1)
        (unlabelled_indices,) = np.nonzero(self.surfels.labels == IGNORE_LABEL)
        tree = KDTree(self.surfels.centres[has_votes])
        distances, neighbours = tree.query(
            self.surfels.centres[unlabelled_indices], distance_upper_bound=_PROPAGATION_RADIUS_M
        )
        is_found = np.isfinite(distances)
        self.surfels.labels[unlabelled_indices[is_found]] = voted_labels[neighbours[is_found]]
