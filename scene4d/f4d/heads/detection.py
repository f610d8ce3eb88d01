"""The 3D detection head: a DETR-style decoder whose object queries are anchored at 3D reference points."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from scene4d.f4d.config import ModelConfig
from scene4d.f4d.heads.deformable import DecoderLayer, PositionEmbedding, rotate_from_radial_frame
from scene4d.f4d.heads.denoising import DenoisingQueries, make_attention_mask
from scene4d.f4d.heads.image_detector import PRIOR_LOGIT, ImageDetections, ImageDetector
from scene4d.f4d.heads.pyramid import PyramidFeatures
from scene4d.f4d.layers import disable_autocast, make_mlp
from scene4d.geometry.boxes import Boxes
from scene4d.geometry.tensors import TensorFields
from scene4d.io.driving import LabelSpec

MAX_BOXES = 300
REFERENCE_POINT_UNIT_M = 20.0  # of the learned points; a large unit lets the optimiser move them
_OFFSET_UNIT_M = 2.0
_VELOCITY_UNIT_M_PER_S = 4.0
_MAX_LOG_SIZE = 4


@dataclass
class Detections(TensorFields):
    """The outputs of every decoder layer in training, else of the last. Denoising queries follow the object queries."""

    logits: Float[Tensor, "*n layers q classes"]
    codes: Float[Tensor, "*n layers q 10"]  # see `encode_boxes`
    attribute_logits: Float[Tensor, "*n layers q attributes"]
    image_detections: ImageDetections | None = None  # in training only


def encode_boxes(boxes: Boxes) -> Float[Tensor, "*n 10"]:
    """Return the regression targets: centre (3), log size (3), sine and cosine of the yaw, velocity (2)."""
    yaw = boxes.yaw[..., None]
    return torch.cat([boxes.centre, boxes.size.clamp(min=1e-2).log(), yaw.sin(), yaw.cos(), boxes.velocity], -1)


class DetectionHead(nn.Module):
    allowed_attributes: Tensor

    def __init__(self, config: ModelConfig, spec: LabelSpec) -> None:
        super().__init__()
        width = config.decoder_width
        self.class_count = len(spec.box_classes)
        self.radial_heading = config.radial_heading
        self.points = nn.Parameter(_sample_reference_points(config.queries, spec) / REFERENCE_POINT_UNIT_M)
        self.query = nn.Parameter(0.3 * torch.randn(width))
        self.place = PositionEmbedding(width)
        offset_count = 4 if config.deformable else 0
        self.layers = nn.ModuleList(
            DecoderLayer(width, 1, offset_count, initial_radius=3.0 if index == 0 else 2.0)
            for index in range(config.detection_layers)
        )
        self.norm = nn.LayerNorm(width)
        self.regress = nn.ModuleList(make_mlp(width, width, 10, near_zero=True) for _ in self.layers)
        self.classify = make_mlp(width, width, self.class_count + len(spec.attributes), near_zero=True)
        self.image_detector = None
        if config.detection_2d:
            self.image_detector = ImageDetector(width, self.class_count, config.image_queries)
        self.embed_ego_velocity = make_mlp(3, width, width, near_zero=True) if config.ego_motion else None
        allowed_attributes = torch.zeros(self.class_count, len(spec.attributes), dtype=torch.bool)
        for label, attributes in enumerate(spec.class_attributes):
            allowed_attributes[label, list(attributes)] = True
        self.register_buffer("allowed_attributes", allowed_attributes, persistent=False)

    def forward(
        self,
        pyramid: PyramidFeatures,
        denoising: DenoisingQueries | None = None,
        ego_velocity: Float[Tensor, "n 3"] | None = None,
    ) -> Detections:
        """Detect in the vehicle frame of n timestamps. `ego_velocity` is forward and left in m/s, and yaw in rad/s."""
        points = (self.points * REFERENCE_POINT_UNIT_M).expand(len(pyramid.levels[0]), -1, -1)
        queries = self.query.expand(*points.shape[:2], -1)
        image_detections = None
        if self.image_detector and (self.training or self.image_detector.proposal_count):
            image_detections = self.image_detector(pyramid)
            if self.image_detector.proposal_count:
                proposal_points, proposal_features = self.image_detector.make_proposals(image_detections, pyramid)
                points = torch.cat([points, proposal_points], 1)
                queries = torch.cat([queries, self.query + proposal_features], 1)
        attention_mask = None
        if denoising is not None:
            attention_mask = make_attention_mask(points.shape[1], denoising)
            denoising_points = denoising.points.flatten(1, 2)
            points = torch.cat([points, denoising_points], 1)
            queries = torch.cat([queries, self.query.expand(*denoising_points.shape[:2], -1)], 1)
        if self.embed_ego_velocity and ego_velocity is not None:
            scaled_velocity = torch.cat([ego_velocity[:, :2] / _VELOCITY_UNIT_M_PER_S, 4 * ego_velocity[:, 2:]], -1)
            queries = queries + self.embed_ego_velocity(scaled_velocity)[:, None]

        states = []
        codes = []
        for layer, regress in zip(self.layers, self.regress, strict=True):
            queries = layer(queries, self.place(points), points[:, :, None], pyramid, attention_mask)
            states.append(self.norm(queries))
            with disable_autocast(queries):
                codes.append(self._make_codes(regress(states[-1].float()), points))
            points = codes[-1][..., :3].detach()  # iterative refinement
        first_layer = 0 if self.training else -1
        logits = self.classify(torch.stack(states[first_layer:], 1)).float()
        return Detections(
            logits=logits[..., : self.class_count] + PRIOR_LOGIT,
            codes=torch.stack(codes[first_layer:], 1),
            attribute_logits=logits[..., self.class_count :],
            image_detections=image_detections if self.training else None,
        )

    def decode_boxes(self, detections: Detections) -> Boxes:
        """Return the boxes of the best-scoring pairs of query and class, best first, from outputs at inference."""
        all_scores = detections.logits[..., -1, :, :].sigmoid().flatten(-2)
        scores, pair_indices = all_scores.topk(min(MAX_BOXES, all_scores.shape[-1]))
        query_indices = pair_indices[..., None] // self.class_count
        labels = pair_indices % self.class_count
        codes = detections.codes[..., -1, :, :].take_along_dim(query_indices, -2)
        attribute_logits = detections.attribute_logits[..., -1, :, :].take_along_dim(query_indices, -2)
        attribute_logits = attribute_logits.masked_fill(~self.allowed_attributes[labels], -torch.inf)
        attribute_logits = F.pad(attribute_logits, (1, 0), value=-1e9)  # attribute -1, for a class that has none
        return Boxes(
            centre=codes[..., :3],
            size=codes[..., 3:6].clamp(-_MAX_LOG_SIZE, _MAX_LOG_SIZE).exp(),
            yaw=torch.atan2(codes[..., 6], codes[..., 7]),
            velocity=codes[..., 8:],
            label=labels,
            attribute=attribute_logits.argmax(-1) - 1,
            track=torch.full_like(labels, -1),
            score=scores,
        )

    def _make_codes(self, raw: Float[Tensor, "n q 10"], points: Float[Tensor, "n q 3"]) -> Float[Tensor, "n q 10"]:
        offsets, log_sizes, heading, velocity = raw.split([3, 3, 2, 2], -1)
        centres = points + _OFFSET_UNIT_M * rotate_from_radial_frame(offsets, points.detach())
        if self.radial_heading:  # an object's appearance depends on its yaw relative to the line of sight
            direction = rotate_from_radial_frame(F.pad(heading.flip(-1), (0, 1)), centres.detach())
            heading = direction[..., :2].flip(-1)
        return torch.cat([centres, log_sizes, heading, _VELOCITY_UNIT_M_PER_S * velocity], -1)


def _sample_reference_points(query_count: int, spec: LabelSpec) -> Float[Tensor, "q 3"]:
    """Cover the detection range with a Sobol sequence, 1 m above the vehicle frame's origin."""
    minimum, maximum = torch.tensor(spec.box_range).view(2, 3)[:, :2]
    fractions = torch.quasirandom.SobolEngine(2).draw(query_count + 2)[2:]  # without the corner and the centre
    return F.pad(minimum + fractions * (maximum - minimum), (0, 1), value=1.0)
