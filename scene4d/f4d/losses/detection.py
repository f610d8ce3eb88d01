"""DETR's set prediction loss for 3D boxes: Hungarian matching, then focal and L1 losses."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int64
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss

from scene4d.f4d.heads.denoising import PADDING_INDEX, DenoisingQueries
from scene4d.f4d.heads.detection import Detections, encode_boxes
from scene4d.f4d.losses.common import LossTerms, compute_masked_mean, make_zero_loss
from scene4d.f4d.losses.image_boxes import compute_image_box_loss
from scene4d.f4d.losses.weights import LossWeights
from scene4d.f4d.runtime import is_static_shape_required
from scene4d.geometry.boxes import Boxes
from scene4d.geometry.tensors import make_constant_vector
from scene4d.io.driving import DrivingSample, LabelSpec
from scene4d.kernels import solve_assignment
from scene4d.kernels.dispatch import Backend

_CODE_WEIGHTS = (2.0, 2.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 0.2, 0.2)  # in the order of `encode_boxes`
_MATCHED_CODE_COUNT = 8  # the matching cost excludes velocity
_FOCAL_ALPHA = 0.25
_MAX_COST = 1e6
_BOX_PADDING_MULTIPLE = 8  # limits the number of shapes, each of which needs a cuDNN plan and a CUDA graph


def get_padded_box_count(boxes: Boxes) -> int:
    return (boxes.label.shape[-1] // _BOX_PADDING_MULTIPLE + 1) * _BOX_PADDING_MULTIPLE


def select_training_boxes(batch: DrivingSample, spec: LabelSpec) -> Boxes | None:
    """Return the batch's boxes with those outside `spec.box_range` turned into padding, and at least one slot."""
    if batch.boxes is None:
        return None
    boxes = batch.boxes.pad(get_padded_box_count(batch.boxes))
    min_x, min_y, _, max_x, max_y, _ = spec.box_range
    x, y, _ = boxes.centre.unbind(-1)
    is_in_range = (x >= min_x) & (x <= max_x) & (y >= min_y) & (y <= max_y)
    return boxes.replace(label=boxes.label.where(is_in_range, -1))


def compute_detection_losses(
    detections: Detections, denoising: DenoisingQueries | None, batch: DrivingSample, weights: LossWeights
) -> LossTerms:
    """Return the weighted terms, summed over the decoder's layers. `batch.boxes` come from `select_training_boxes`."""
    image_detections = detections.image_detections
    if batch.boxes is None or batch.has_boxes is None:
        outputs = [detections.logits, detections.codes, detections.attribute_logits]
        return {"box_class": make_zero_loss(*outputs, *(vars(image_detections).values() if image_detections else ()))}
    queries = detections.replace(image_detections=None).map(lambda field: field.flatten(0, 1))
    boxes = batch.boxes.map(lambda field: field.flatten(0, 1))
    _, layer_count, query_count, class_count = queries.logits.shape
    is_class_labelled = batch.has_boxes[..., None].expand(-1, -1, class_count)
    if batch.has_class is not None:
        is_class_labelled = is_class_labelled & batch.has_class[:, None]
    is_class_labelled = is_class_labelled.flatten(0, 1)

    object_query_count = query_count - (0 if denoising is None else denoising.box_index[0].numel())
    object_queries = queries[:, :, :object_query_count]
    box_indices = match_queries(object_queries, boxes, weights)
    terms = _compute_assigned_losses(object_queries, box_indices, boxes, is_class_labelled, weights)
    if denoising is not None:
        denoising_queries = queries[:, :, object_query_count:]
        box_indices = denoising.box_index.flatten(1)[:, None].expand(-1, layer_count, -1)
        denoising_terms = _compute_assigned_losses(denoising_queries, box_indices, boxes, is_class_labelled, weights)
        terms["denoising"] = weights.denoising * torch.stack(list(denoising_terms.values())).sum()
    if image_detections is not None:
        image_detections = image_detections.map(lambda field: field.flatten(0, 1))
        image_loss = compute_image_box_loss(image_detections, batch, is_class_labelled)
        terms["detection_2d"] = weights.detection_2d * image_loss
    return terms


@torch.no_grad()
def match_queries(queries: Detections, boxes: Boxes, weights: LossWeights) -> Int64[Tensor, "n layers q"]:
    """Return each query's index into the [n, k] `boxes` under the minimum-cost assignment (Hungarian), or -1."""
    logits = queries.logits.take_along_dim(boxes.label.clamp(min=0)[:, None, None], -1)
    probability = logits.sigmoid()
    negative_loss = -(1 - _FOCAL_ALPHA) * probability**2 * F.logsigmoid(-logits)
    positive_loss = -_FOCAL_ALPHA * (1 - probability) ** 2 * F.logsigmoid(logits)
    true_codes = encode_boxes(boxes)[:, None, None]
    distance = sum(
        weight * (queries.codes[..., index, None] - true_codes[..., index]).abs()
        for index, weight in enumerate(_CODE_WEIGHTS[:_MATCHED_CODE_COUNT])
    )
    costs = weights.box_class * (positive_loss - negative_loss) + weights.box_regression * distance
    costs = costs.nan_to_num(_MAX_COST, _MAX_COST, -_MAX_COST).mT
    is_valid = boxes.valid[:, None].expand(costs.shape[:3])
    backend: Backend = "auto" if is_static_shape_required() else "torch"  # only a CUDA graph cannot call SciPy
    box_indices = solve_assignment(costs.flatten(0, 1), is_valid.flatten(0, 1), backend=backend)
    return box_indices.unflatten(0, costs.shape[:2])


def _compute_assigned_losses(
    queries: Detections,
    box_indices: Int64[Tensor, "n layers q"],
    boxes: Boxes,
    is_class_labelled: Bool[Tensor, "n classes"],
    weights: LossWeights,
) -> LossTerms:
    """`box_indices` holds each query's box, `BACKGROUND_INDEX` or `PADDING_INDEX`."""
    layer_count = box_indices.shape[1]
    is_positive = box_indices >= 0
    frame_indices = torch.arange(len(box_indices), device=box_indices.device)[:, None, None]
    selection = (frame_indices, box_indices.clamp(min=0))
    normaliser = layer_count / is_positive.sum().clamp(min=layer_count)  # 1 / the boxes per layer

    classes = torch.arange(is_class_labelled.shape[1], device=box_indices.device)
    class_targets = (boxes.label[selection][..., None] == classes) & is_positive[..., None]
    focal_loss = sigmoid_focal_loss(queries.logits, class_targets.float(), _FOCAL_ALPHA)
    focal_loss = focal_loss.where(is_class_labelled[:, None, None] & (box_indices != PADDING_INDEX)[..., None], 0)

    true_codes = encode_boxes(boxes)[selection]
    errors = (queries.codes - true_codes.nan_to_num()).abs().where(is_positive[..., None] & true_codes.isfinite(), 0)
    code_weights = make_constant_vector(errors, _CODE_WEIGHTS)
    terms = {
        "box_class": weights.box_class * focal_loss.sum() * normaliser,
        "box_regression": weights.box_regression * (errors.sum((0, 1, 2)) * code_weights).sum() * normaliser,
    }
    if queries.attribute_logits.shape[-1]:
        attributes = boxes.attribute[selection]
        log_probabilities = queries.attribute_logits.log_softmax(-1)
        cross_entropy = -log_probabilities.take_along_dim(attributes.clamp(min=0)[..., None], -1)[..., 0]
        attribute_loss = compute_masked_mean(cross_entropy, is_positive & (attributes >= 0))
        terms["box_attribute"] = weights.box_attribute * layer_count * attribute_loss
    return terms
