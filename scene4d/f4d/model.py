"""Foundation4D: one window of multi-camera video to poses, depth, boxes, occupancy and Gaussians."""

import math
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast

import torch
from jaxtyping import Float, UInt8
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from scene4d.f4d.backbone.aggregator import RIG_TOKEN_INDEX, SPECIAL_TOKEN_COUNT, Aggregator
from scene4d.f4d.backbone.encoder import Encoder
from scene4d.f4d.backbone.motion import compute_motion_features
from scene4d.f4d.config import PATCH_SIZE, TASKS, ModelConfig, validate_tasks
from scene4d.f4d.heads.denoising import DenoisingQueries, make_denoising_queries
from scene4d.f4d.heads.dense import DenseHeads
from scene4d.f4d.heads.detection import DetectionHead
from scene4d.f4d.heads.extra import ExtraHead, ExtraHeads
from scene4d.f4d.heads.gaussians import GaussianHead
from scene4d.f4d.heads.occupancy import OccupancyHead
from scene4d.f4d.heads.poses import PoseHeads
from scene4d.f4d.heads.pyramid import FeaturePyramid
from scene4d.f4d.prediction import PoseSource, Prediction, compute_ego_velocity, mask_padding, set_camera_poses
from scene4d.f4d.runtime import RuntimeConfig, RuntimeConfigurable
from scene4d.geometry.cameras import Camera
from scene4d.geometry.se3_torch import compose_poses, invert_pose
from scene4d.geometry.tensors import TensorFields
from scene4d.io.driving import DrivingSample, LabelSpec
from scene4d.utils.errors import UserError

_CHUNK_PATCHES = 70_000  # encoder patches decoded at once: two timestamps at the paper's size
_MIN_COMPILED_PATCHES = 1000  # per image. With fewer, a step is bound by Python, which compiling does not cure


@dataclass
class _HeadInputs(TensorFields):
    """The inputs of the per-timestamp heads, with windows and time flattened into n."""

    images: UInt8[Tensor, "n c 3 height width"]
    features: Float[Tensor, "n c rows columns d"]
    camera: Camera
    vehicle_from_camera: Float[Tensor, "n c 4 4"]
    vehicle_from_grid: Float[Tensor, "n 4 4"]
    ego_velocity: Float[Tensor, "n 3"] | None = None
    denoising: DenoisingQueries | None = None


class Foundation4D(RuntimeConfigurable):
    """The encoder, the aggregator and one head per task. Attribute names are `state_dict` keys in checkpoints."""

    def __init__(
        self,
        architecture: ModelConfig,
        spec: LabelSpec,
        tasks: Collection[str] = ("geo",),
        pretrained: bool | Path = False,
        seed: int = 0,
        extra_heads: ExtraHeads | None = None,
    ) -> None:
        """Build the model.

        Args:
            architecture: The layers' sizes and options.
            spec: The classes, detection range and occupancy grid, which size the heads.
            tasks: The heads to build, from `TASKS`.
            pretrained: True for the encoder's published weights, or a file that contains them.
            seed: Each submodule is initialised from this and its own name, whichever others are built.
            extra_heads: Factories of the user's own heads, by name.
        """
        super().__init__()
        self.architecture = architecture
        self.spec = spec
        self.tasks = tuple(tasks)
        _validate_labels(self.tasks, spec)
        if architecture.ego_motion and "geo" not in tasks:
            raise UserError(f"model.ego_motion=true needs the task geo, got tasks={list(tasks)}.")

        def build_seeded(seed_name: str, factory: Callable[..., Any], *arguments: Any, enabled: bool = True) -> Any:
            """A change of `seed_name` changes the initial weights, and so every loss curve."""
            if not enabled:
                return None
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(zlib.crc32(f"{seed} {seed_name}".encode()))
                return factory(*arguments)

        encoder_arguments = (architecture.encoder, architecture.encoder_options, pretrained, architecture.encoder_taps)
        self.encoder: Encoder = build_seeded("Encoder", Encoder, *encoder_arguments)
        width = self.encoder.width
        has_geometry = "geo" in tasks
        self.aggregator: Aggregator = build_seeded("Aggregator", Aggregator, width, architecture)
        self.poses: PoseHeads | None = build_seeded(
            "PoseHeads", PoseHeads, 2 * width, architecture, enabled=has_geometry
        )
        self.dense: DenseHeads | None = build_seeded(
            "DenseHeads", DenseHeads, width, architecture, enabled=has_geometry
        )
        self.pyramid: FeaturePyramid | None = build_seeded(
            "FeaturePyramid", FeaturePyramid, width, architecture.decoder_width, enabled=_needs_pyramid(tasks)
        )
        self.detection: DetectionHead | None = build_seeded(
            "DetectionHead", DetectionHead, architecture, spec, enabled="det" in tasks
        )
        self.occupancy: OccupancyHead | None = build_seeded(
            "OccupancyHead", OccupancyHead, architecture, spec, enabled="occ" in tasks
        )
        self.gaussians: GaussianHead | None = build_seeded(
            "GaussianHead", GaussianHead, width, architecture, enabled="gs" in tasks
        )
        self.extra = nn.ModuleDict()
        for name, factory in (extra_heads or {}).items():
            if name in TASKS or not name.isidentifier() or hasattr(self.extra, name):
                raise UserError(f"extra_heads.{name}: the name must be an identifier, and not a task or attribute.")
            head = build_seeded(name, factory, width, spec)
            if not isinstance(head, ExtraHead):
                raise UserError(f"extra_heads.{name} must derive from ExtraHead, got {type(head).__name__}.")
            self.extra[name] = head
        self.set_runtime()
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @property
    def extra_heads(self) -> dict[str, ExtraHead]:
        return cast("dict[str, ExtraHead]", dict(self.extra))

    def set_runtime(
        self,
        attention: str = "auto",
        recompute: bool = False,
        compile: bool | Literal["auto"] = "auto",
        fp8: bool = False,
        cuda_graph: bool | Literal["auto"] = False,
    ) -> None:
        """Set the `RuntimeConfig` of every submodule. Only `fp8` changes results by more than rounding."""
        has_small_images = math.prod(self.architecture.image_size) < _MIN_COMPILED_PATCHES * PATCH_SIZE**2
        if compile == "auto" and has_small_images:
            compile = False
        if cuda_graph == "auto" and (recompute or not has_small_images):  # GPU-bound, and short of memory
            cuda_graph = False
        runtime = RuntimeConfig(attention, recompute, compile, fp8, cuda_graph)
        for module in self.modules():
            if isinstance(module, RuntimeConfigurable):
                module.runtime = runtime
        self.encoder.vit.set_grad_checkpointing(recompute and not self.encoder.has_standard_blocks)

    def encode(self, images: UInt8[Tensor, "*n 3 height width"]) -> Float[Tensor, "*n rows columns d"]:
        """Return the encoder's features. They depend on one image each, so overlapping windows can share them."""
        flat_images = images.flatten(0, -4)
        if self.training:  # in one call: under FSDP, ranks with different camera counts must make equally many
            return self.encoder(flat_images).unflatten(0, images.shape[:-3])
        chunk_count = math.ceil(flat_images[:, 0].numel() / (2 * _CHUNK_PATCHES * PATCH_SIZE**2))
        features = torch.cat([self.encoder(chunk) for chunk in flat_images.chunk(chunk_count)])
        return features.unflatten(0, images.shape[:-3])

    def forward(
        self,
        batch: DrivingSample,
        features: Float[Tensor, "b t c rows columns d"] | None = None,
        tasks: Collection[str] | None = None,
        poses: PoseSource = "predicted",
        rig: PoseSource = "reference",
        last_only: bool = False,
        motion_features: Float[Tensor, "b t c patches m"] | None = None,
    ) -> Prediction:
        """Predict a batch of windows.

        Args:
            batch: Images, exposure times and calibration. Its boxes are read in training only, for denoising.
            features: The result of `encode(batch.images)`, if it is already known.
            tasks: The heads to run; by default all.
            poses: The source of the result's world poses. The batch's own are read only for "reference".
            rig: With predicted poses, whether the calibration or the rig head gives the cameras' extrinsics.
            last_only: Whether the per-timestamp heads decode only each window's last timestamp. Their outputs then have
                t = 1, and there is no sky.
            motion_features: The result of `compute_motion_features(batch.images, ...)`, if it is already known.
        """
        tasks = self.tasks if tasks is None else tasks
        features = self.encode(batch.images) if features is None else features
        if motion_features is None:
            motion_features = compute_motion_features(batch.images, self.architecture.matching_levels)
        taps = self.aggregator(features, motion_features, batch.camera, batch.times)
        prediction = Prediction(extra={name: head(taps[-1], features) for name, head in self.extra.items()} or None)
        if self.poses and ("geo" in tasks or self.architecture.ego_motion):
            prediction.pose_estimates = self.poses(taps[-1], motion_features, batch.times)
        if poses == "reference":
            _copy_reference_poses(prediction, batch)
        elif prediction.pose_estimates:
            set_camera_poses(prediction, prediction.pose_estimates, batch, rig)
        rig_tokens = taps[-1][..., RIG_TOKEN_INDEX, :].clone()

        inputs = self._make_head_inputs(batch, features, prediction, tasks)
        if last_only:
            timestamp_count = batch.times.shape[1]
            inputs = inputs[timestamp_count - 1 :: timestamp_count].map(Tensor.contiguous)
            taps = [tap[:, -1:] for tap in taps]
        prediction.denoising = inputs.denoising
        chunks = self._decode_in_chunks(inputs, taps, tasks)
        del taps, features, motion_features, inputs  # concatenation doubles the chunks' memory
        decoded = chunks[0] if len(chunks) == 1 else Prediction.cat(chunks)
        del chunks
        decoded = decoded.map(lambda field: field.unflatten(0, (len(batch.times), -1)))
        prediction = prediction.replace(
            dense=decoded.dense, gaussians=decoded.gaussians, detections=decoded.detections, occupancy=decoded.occupancy
        )
        if batch.is_padding is not None:
            mask_padding(prediction, batch.is_padding[:, -1:] if last_only else batch.is_padding)
        if self.detection and prediction.detections and not self.training:
            prediction.boxes = self.detection.decode_boxes(prediction.detections)
        if self.gaussians and prediction.gaussians:
            prediction.sky = None if last_only else self.predict_sky(batch, prediction)
            prediction.colour_response = self.gaussians.predict_colour_response(rig_tokens)
        return prediction

    def predict_sky(self, batch: DrivingSample, prediction: Prediction) -> Float[Tensor, "b 6 3 size size"]:
        """Return the cubemap of what `prediction`'s Gaussians leave uncovered in the images of `batch`."""
        assert self.gaussians and prediction.gaussians and prediction.world_from_camera is not None
        sky_weights = (1 - prediction.gaussians.opacities.detach()) ** 4
        if batch.is_padding is not None:
            sky_weights = sky_weights * ~batch.is_padding
        return self.gaussians.predict_sky(batch.images, sky_weights, batch.dense_camera, prediction.world_from_camera)

    def convert_backbone_to_bfloat16(self) -> None:
        """Store the blocks' linear layers as autocast uses them, for inference under it. Results do not change."""
        for blocks in (self.encoder.vit.blocks, self.aggregator.image_blocks, self.aggregator.cross_blocks):
            for layer in blocks.modules():
                if isinstance(layer, nn.Linear):
                    layer.bfloat16()

    def _make_head_inputs(
        self, batch: DrivingSample, features: Tensor, prediction: Prediction, tasks: Collection[str]
    ) -> _HeadInputs:
        window_count, timestamp_count = features.shape[:2]
        window_indices = torch.arange(window_count * timestamp_count, device=features.device) // timestamp_count
        vehicle_from_grid = batch.vehicle_from_grid
        if vehicle_from_grid is None:
            vehicle_from_grid = torch.eye(4, device=features.device).expand(window_count, 4, 4)
        inputs = _HeadInputs(
            images=batch.images.flatten(0, 1),
            features=features.flatten(0, 1),
            camera=batch.camera[window_indices],
            vehicle_from_camera=batch.vehicle_from_camera[window_indices],
            vehicle_from_grid=vehicle_from_grid[window_indices],
        )
        if self.architecture.ego_motion:
            assert prediction.world_from_vehicle is not None and prediction.world_from_camera is not None
            world_from_vehicle = prediction.world_from_vehicle.detach()
            vehicle_from_world = invert_pose(world_from_vehicle)[:, :, None]
            # Each camera's pose at its own exposure, in the vehicle frame of the label time.
            vehicle_from_camera = compose_poses(vehicle_from_world, prediction.world_from_camera.detach())
            inputs.vehicle_from_camera = vehicle_from_camera.flatten(0, 1)
            inputs.ego_velocity = compute_ego_velocity(world_from_vehicle, batch.label_times).flatten(0, 1)
        group_count = self.architecture.denoising_groups
        if self.training and "det" in tasks and group_count and batch.boxes is not None:
            inputs.denoising = make_denoising_queries(batch.boxes.map(lambda field: field.flatten(0, 1)), group_count)
        return inputs

    def _decode_in_chunks(self, inputs: _HeadInputs, taps: list[Tensor], tasks: Collection[str]) -> list[Prediction]:
        """Run the per-timestamp heads on a few timestamps at a time, which bounds their memory."""
        timestamp_count, camera_count, row_count, column_count, _ = inputs.features.shape
        tap_grids = [tap[..., SPECIAL_TOKEN_COUNT:, :].flatten(0, 1).unflatten(2, (row_count // 2, -1)) for tap in taps]
        chunk_size = max(_CHUNK_PATCHES // (camera_count * row_count * column_count), 1)
        chunks = []
        for start in range(0, timestamp_count, chunk_size):
            span = slice(start, start + chunk_size)
            arguments = (inputs[span], [grid[span].flatten(0, 1) for grid in tap_grids], tasks)
            if self.runtime.recompute and torch.is_grad_enabled():
                chunks.append(checkpoint(self._decode_chunk, *arguments, use_reentrant=False))
            else:
                chunks.append(self._decode_chunk(*arguments))
        return chunks

    def _decode_chunk(self, inputs: _HeadInputs, taps: list[Tensor], tasks: Collection[str]) -> Prediction:
        features = inputs.features.flatten(0, 1)
        chunk = Prediction()
        if self.dense and "geo" in tasks:
            images = inputs.images.flatten(0, 1)
            camera = inputs.camera.map(lambda field: field.flatten(0, 1))
            chunk.dense = self.dense(taps, features, images, camera, inputs.vehicle_from_camera.flatten(0, 1))
            if self.gaussians and "gs" in tasks:
                dense_camera = camera.resize(camera.width // 2, camera.height // 2)
                chunk.gaussians = self.gaussians(taps, features, images, chunk.dense, dense_camera)
            chunk = chunk.map(lambda field: field.unflatten(0, inputs.images.shape[:2]))
        if self.pyramid and _needs_pyramid(tasks):
            pyramid = self.pyramid(taps[-1], features, inputs.camera, inputs.vehicle_from_camera)
            if self.detection and "det" in tasks:
                chunk.detections = self.detection(pyramid, inputs.denoising, inputs.ego_velocity)
            if self.occupancy and "occ" in tasks:
                chunk.occupancy = self.occupancy(pyramid, inputs.vehicle_from_grid)
        return chunk


def _needs_pyramid(tasks: Collection[str]) -> bool:
    return "det" in tasks or "occ" in tasks


def _validate_labels(tasks: tuple[str, ...], spec: LabelSpec) -> None:
    validate_tasks(tasks)
    if "det" in tasks and not spec.box_classes:
        raise UserError(f"tasks={list(tasks)} includes det, but this dataset has no boxes. Choose tasks without det.")
    if "occ" in tasks and spec.grid is None:
        raise UserError(
            f"tasks={list(tasks)} includes occ, but this dataset has no occupancy labels as configured. Choose tasks "
            "without occ, or add labels: data.labels_dir= takes the output of `scene4d label`, and nuScenes takes "
            "data.occupancy=."
        )


def _copy_reference_poses(prediction: Prediction, batch: DrivingSample) -> None:
    if batch.world_from_camera is None:
        raise UserError("poses=reference was requested, but this dataset has no reference poses.")
    prediction.world_from_camera = batch.world_from_camera
    prediction.world_from_vehicle = batch.world_from_vehicle
    prediction.world_from_held_out_camera = batch.held_out.world_from_camera if batch.held_out else None
