"""Optional: restrict each moving object's depth to the instance mask that SAM predicts from its projected box.

A box is rigid and a person is not, so points that were merged from several scans extend past the body.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Float32, UInt8
from scipy import ndimage

from scene4d.datamodules.driving.pixels import resize_labels
from scene4d.geometry.se3 import transform_points_float32
from scene4d.labelling.camera_view import CameraView
from scene4d.labelling.depth import compute_box_exit_depth
from scene4d.labelling.scene import ActorSnapshot
from scene4d.labelling.tracks import find_enclosing_boxes
from scene4d.utils.devices import resolve_device
from scene4d.utils.errors import UserError

# Maps an image and box prompts (left, top, right, bottom, in its pixels) to one mask per prompt.
InstanceSegmenter = Callable[[UInt8[np.ndarray, "h w 3"], Float[np.ndarray, "n 4"]], Bool[np.ndarray, "n h w"]]

_MIN_PIXEL_COUNT = 30  # with depth, for an object to get a prompt


class SamSegmenter:
    """An `InstanceSegmenter`. `model_name` is a SAM checkpoint on Hugging Face or a directory, loaded on first use."""

    def __init__(self, model_name: str) -> None:
        self.model_name = model_name

    @cached_property
    def _model_and_processor(self) -> tuple[Any, Any]:
        from transformers import SamModel, SamProcessor

        try:
            model = SamModel.from_pretrained(self.model_name)
            processor = SamProcessor.from_pretrained(self.model_name)
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot load sam={self.model_name}: {error}") from error
        return model.to(resolve_device()).eval(), processor

    @torch.no_grad()
    def __call__(self, image: np.ndarray, box_prompts: np.ndarray) -> np.ndarray:
        model, processor = self._model_and_processor
        inputs = processor(image, input_boxes=[box_prompts.tolist()], return_tensors="pt").to(model.device)
        logits = model(**inputs, multimask_output=False).pred_masks
        (masks,) = processor.post_process_masks(logits, inputs["original_sizes"], inputs["reshaped_input_sizes"])
        return masks[:, 0].cpu().numpy()


def trim_actor_depth(
    depth: Float32[np.ndarray, "h w"],
    image: UInt8[np.ndarray, "height width 3"],
    view: CameraView,
    actors: ActorSnapshot,
    segmenter: InstanceSegmenter,
) -> None:
    """Set `depth` to 0, in place, at the pixels of a moving object that lie outside its dilated instance mask."""
    is_moving = actors.box_velocities.any(1)
    scene_from_boxes = actors.extrapolate_boxes(view.time)[is_moving]
    sizes = actors.box_sizes[is_moving]
    rays = view.camera.compute_rays().numpy()
    points = transform_points_float32(view.scene_from_camera, (rays * depth[..., None])[depth > 0])
    box_indices = np.full(depth.shape, -1)
    box_indices[depth > 0] = find_enclosing_boxes(points, scene_from_boxes, sizes)
    pixel_counts = np.bincount(box_indices[box_indices >= 0], minlength=1)
    prompts = {}
    for box in np.flatnonzero(pixel_counts >= _MIN_PIXEL_COUNT):
        exit_depth = compute_box_exit_depth(view, rays, scene_from_boxes[[box]], sizes[[box]])
        rows, columns = np.nonzero(np.isfinite(exit_depth))
        if len(rows):
            prompts[box] = (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
    if not prompts:
        return
    masks = segmenter(image, np.array(list(prompts.values())) * image.shape[0] / depth.shape[0])
    for box, mask in zip(prompts, resize_labels(torch.from_numpy(masks), view.size).numpy(), strict=True):
        depth[(box_indices == box) & ~ndimage.binary_dilation(mask)] = 0
