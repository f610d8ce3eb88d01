"""YOLOX's loss with SimOTA assignment, against the 3D boxes' projections into each camera."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int64
from torch import Tensor

from scene4d.f4d.heads.image_detector import ImageDetections, make_cell_centres
from scene4d.f4d.runtime import is_static_shape_required
from scene4d.geometry.se3_torch import invert_pose, transform_points
from scene4d.io.driving import DrivingSample

_MAX_CELLS_PER_BOX = 10
_CENTRE_RADIUS = 1.5  # in cells
_IOU_LOSS_WEIGHT = 5
_IOU_COST_WEIGHT = 3
_LOG_DEPTH_WEIGHT = 10
_MIN_CENTRE_DEPTH_M = 1.0


def compute_image_box_loss(
    detections: ImageDetections, batch: DrivingSample, is_class_labelled: Bool[Tensor, "n classes"]
) -> Float[Tensor, ""]:
    """Return the objectness, class, IoU and 3D centre losses of [n, c] `detections`, per positive cell."""
    rectangles, centres, labels = project_boxes(batch)
    cells = make_cell_centres((batch.camera.height, batch.camera.width), labels.device)
    is_positive, box_indices = _assign_simota(detections, rectangles, labels, cells)
    iou = _compute_iou(detections.boxes, rectangles.take_along_dim(box_indices[..., None], 2))
    cell_labels = labels.gather(2, box_indices).clamp(min=0)
    classes = torch.arange(is_class_labelled.shape[1], device=labels.device)
    class_targets = (cell_labels[..., None] == classes) * iou.detach()[..., None]
    targets = torch.cat([is_positive[..., None], class_targets], -1)
    cross_entropy = F.binary_cross_entropy_with_logits(detections.logits, targets, reduction="none")
    objectness_loss = cross_entropy[..., 0] * is_class_labelled.any(-1)[:, None, None]
    class_loss = (cross_entropy[..., 1:] * is_class_labelled[:, None, None]).sum(-1)
    positive_loss = _IOU_LOSS_WEIGHT * (1 - iou**2) + class_loss
    if detections.centres is not None:
        true_centres = centres.take_along_dim(box_indices[..., None], 2)
        positive_loss = positive_loss + _compute_centre_loss(detections.centres, true_centres, cells)
    return (objectness_loss + positive_loss * is_positive).sum() / is_positive.sum().clamp(min=1)


@torch.no_grad()
def project_boxes(
    batch: DrivingSample,
) -> tuple[Float[Tensor, "b*t c k 4"], Float[Tensor, "b*t c k 3"], Int64[Tensor, "b*t c k"]]:
    """Project the batch's boxes into each camera, the visible ones first.

    Returns:
        rectangles: x0, y0, x1, y1 in pixels, clipped to the image.
        centres: The 3D centre's pixel x, pixel y and z-depth in metres.
        labels: Class indices; -1 for a box of which the camera sees no corner.
    """
    assert batch.boxes is not None
    camera_from_vehicle = invert_pose(batch.vehicle_from_camera)[:, None, :, None]
    cameras = batch.camera[:, None]
    corners = transform_points(camera_from_vehicle, batch.boxes.compute_corners().flatten(2, 3)[:, :, None])
    pixels, is_visible = cameras.project(corners)
    x = pixels[..., 0].clamp(0, cameras.width - 1)
    y = pixels[..., 1].clamp(0, cameras.height - 1)
    pixels = torch.stack([x, y], -1).unflatten(3, (-1, 8))
    rectangles = torch.cat([pixels.amin(4), pixels.amax(4)], -1).flatten(0, 1)
    camera_centres = transform_points(camera_from_vehicle, batch.boxes.centre[:, :, None])
    centres = torch.cat([cameras.project(camera_centres)[0], camera_centres[..., 2:]], -1).flatten(0, 1)
    labels = batch.boxes.label[:, :, None].where(is_visible.unflatten(3, (-1, 8)).any(4), -1).flatten(0, 1)
    order = labels.argsort(dim=2, descending=True, stable=True)
    if not is_static_shape_required():  # dropping the invisible boxes saves memory, but reads their count on the host
        order = order[..., : max(int((labels >= 0).sum(2).max()), 1)]
    box_order = order[..., None]
    return rectangles.take_along_dim(box_order, 2), centres.take_along_dim(box_order, 2), labels.gather(2, order)


@torch.no_grad()
def _assign_simota(
    detections: ImageDetections, rectangles: Tensor, labels: Tensor, cells: Tensor
) -> tuple[Bool[Tensor, "n c cells"], Int64[Tensor, "n c cells"]]:
    """Return which cells are positive, and each one's box index.

    A box takes its k cheapest nearby cells, where k is the sum of its best IoUs. A cell keeps its cheapest box.
    """
    rectangle_centres = (rectangles[..., None, :2] + rectangles[..., None, 2:]) / 2
    is_near = (rectangle_centres - cells[:, :2]).abs().amax(-1) < _CENTRE_RADIUS * cells[:, 2]
    is_candidate = is_near & (labels >= 0)[..., None]
    iou = _compute_iou(detections.boxes[:, :, None], rectangles[..., None, :]) * is_candidate
    class_logits = detections.logits[..., 1:].mT.take_along_dim(labels.clamp(min=0)[..., None], 2)
    class_cost = -(F.logsigmoid(class_logits) + F.logsigmoid(detections.logits[:, :, None, :, 0])) / 2
    cost = (class_cost - _IOU_COST_WEIGHT * (iou + 1e-8).log()).where(is_candidate, torch.inf)
    max_count = min(_MAX_CELLS_PER_BOX, len(cells))
    cell_counts = iou.topk(max_count).values.sum(-1, keepdim=True).nan_to_num().long().clamp(1, max_count)
    cost_threshold = cost.topk(max_count, largest=False).values.gather(-1, cell_counts - 1)
    best_cost, box_indices = cost.where(cost <= cost_threshold, torch.inf).min(2)
    return best_cost.isfinite(), box_indices


def _compute_centre_loss(predicted: Tensor, true_centres: Tensor, cells: Tensor) -> Float[Tensor, "n c cells"]:
    """Return the L1 loss on the centre's pixel, in cells, and on its log depth; zero for a centre at the camera."""
    true_depth = true_centres[..., 2]
    pixel_error = (predicted[..., :2] - true_centres[..., :2]).abs().sum(-1) / cells[:, 2]
    depth_error = (predicted[..., 2] - true_depth.clamp(min=_MIN_CENTRE_DEPTH_M).log()).abs()
    return (pixel_error.log1p() + _LOG_DEPTH_WEIGHT * depth_error).where(true_depth > _MIN_CENTRE_DEPTH_M, 0)


def _compute_iou(first: Float[Tensor, "*n 4"], second: Float[Tensor, "*n 4"]) -> Float[Tensor, "*n"]:
    def compute_area(minimum: Tensor, maximum: Tensor) -> Tensor:
        width, height = (maximum - minimum).clamp(min=0).unbind(-1)
        return width * height

    intersection = compute_area(first[..., :2].maximum(second[..., :2]), first[..., 2:].minimum(second[..., 2:]))
    areas = compute_area(first[..., :2], first[..., 2:]) + compute_area(second[..., :2], second[..., 2:])
    return intersection / (areas - intersection + 1e-6)
