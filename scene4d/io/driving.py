"""The sample type of every driving dataset, and the description of a dataset's labels."""

from dataclasses import dataclass
from typing import Any, Self

from jaxtyping import Bool, Float32, Float64, Int64, UInt8
from torch import Tensor

from scene4d.geometry.boxes import Boxes
from scene4d.geometry.cameras import Camera
from scene4d.geometry.grids import VoxelGrid
from scene4d.geometry.tensors import TensorFields

FREE_LABEL = 0  # a free voxel; class k of `LabelSpec.occupancy_classes` has the label k + 1
IGNORE_LABEL = 255  # an unlabelled pixel or voxel

# The paper has 21 image classes but does not list them. These are Cityscapes' 19, the ego vehicle and "other".
IMAGE_CLASSES = (
    *("road", "sidewalk", "building", "wall", "fence", "pole", "traffic light", "traffic sign", "vegetation"),
    *("terrain", "sky", "person", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle", "ego", "other"),
)
SKY_CLASS = IMAGE_CLASSES.index("sky")
EGO_CLASS = IMAGE_CLASSES.index("ego")

_PER_IMAGE_FIELDS = ("images", "world_from_camera", "depth", "semantics", "is_padding")
_PER_TIMESTAMP_FIELDS = (
    *_PER_IMAGE_FIELDS,
    *("times", "label_times", "frames", "world_from_vehicle", "boxes", "has_boxes", "occupancy", "scored"),
)


@dataclass(frozen=True)
class LabelSpec:
    """The classes and extents of a dataset's labels. It sizes the heads, and is stored in checkpoints."""

    box_classes: tuple[str, ...] = ()
    box_range: tuple[float, ...] = (-51.2, -51.2, -5.0, 51.2, 51.2, 3.0)  # vehicle frame: minimum xyz, maximum xyz
    attributes: tuple[str, ...] = ()
    class_attributes: tuple[tuple[int, ...], ...] = ()  # per box class, the indices of its valid attributes
    occupancy_classes: tuple[str, ...] = ()
    grid: VoxelGrid | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form. The keys are part of the checkpoint and clip formats."""
        return {
            "box_classes": self.box_classes,
            "box_range": self.box_range,
            "attributes": self.attributes,
            "class_attributes": self.class_attributes,
            "occupancy_classes": self.occupancy_classes,
            "grid": serialise_grid(self.grid),
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Invert `to_dict`, also after a round trip through JSON."""
        return cls(
            box_classes=tuple(stored["box_classes"]),
            box_range=tuple(stored["box_range"]),
            attributes=tuple(stored["attributes"]),
            class_attributes=tuple(tuple(indices) for indices in stored["class_attributes"]),
            occupancy_classes=tuple(stored["occupancy_classes"]),
            grid=deserialise_grid(stored["grid"]),
        )


def serialise_grid(grid: VoxelGrid | None) -> dict[str, Any] | None:
    """Return the stored form of a grid."""
    if grid is None:
        return None
    return {"origin": grid.origin, "voxel_size": grid.voxel_size, "shape": grid.shape}


def deserialise_grid(stored: dict[str, Any] | None) -> VoxelGrid | None:
    """Invert `serialise_grid`, also after a round trip through JSON."""
    if not stored:
        return None
    return VoxelGrid(tuple(stored["origin"]), stored["voxel_size"], tuple(stored["shape"]))


@dataclass
class DrivingSample(TensorFields):
    """A window of t timestamps from c cameras. A batch has one more leading dimension.

    Camera 0 is the reference. Its first exposure is time zero, and "world" is the vehicle frame of the first timestamp.
    Lengths are in metres and times in seconds. Dense labels (h, w) are half the image size, as the decoders' outputs
    are. A label that the dataset lacks is None.
    """

    images: UInt8[Tensor, "t c 3 height width"]
    camera: Camera  # [c], at the size of `images`
    vehicle_from_camera: Float32[Tensor, "c 4 4"]
    times: Float32[Tensor, "t c"]  # exposure times
    label_times: Float32[Tensor, "t"]  # the times of `boxes`, `occupancy` and `world_from_vehicle`
    start_us: Int64[Tensor, ""]  # time zero on the dataset's clock
    clip: Int64[Tensor, ""]  # index into the source's clips
    frames: Int64[Tensor, "t"]  # indices into that clip

    world_from_camera: Float32[Tensor, "t c 4 4"] | None = None  # each at its own exposure time
    world_from_vehicle: Float32[Tensor, "t 4 4"] | None = None
    global_from_world: Float64[Tensor, "4 4"] | None = None
    depth: Float32[Tensor, "t c h w"] | None = None  # z-depth; 0 is missing
    semantics: UInt8[Tensor, "t c h w"] | None = None  # indices into IMAGE_CLASSES, or IGNORE_LABEL
    boxes: Boxes | None = None  # [t, n], each in its own timestamp's vehicle frame
    has_boxes: Bool[Tensor, "t"] | None = None  # False for a timestamp without annotation; set with `boxes`
    has_class: Bool[Tensor, "k"] | None = None  # in a mix, the box classes that this sample's dataset annotates
    occupancy: UInt8[Tensor, "t x y z"] | None = None  # FREE_LABEL, class + 1, or IGNORE_LABEL (also where masked)
    vehicle_from_grid: Float32[Tensor, "4 4"] | None = None  # None if the grid lies in the vehicle frame

    scored: Bool[Tensor, "t"] | None = None  # validation: the timestamps that count towards the metrics
    held_out: "DrivingSample | None" = None  # other timestamps to render, in this window's world and clock
    is_padding: Bool[Tensor, "t c h w"] | None = None  # with `model.image_fit=pad`, the pixels outside the recording

    @property
    def dense_camera(self) -> Camera:
        """The cameras at the size of the dense labels and outputs."""
        return self.camera.resize(self.camera.width // 2, self.camera.height // 2)

    def select_timestamps(self, timestamps: list[int]) -> Self:
        """Index the time axis of an unbatched window. The world frame and time zero stay."""
        return self.replace(**{name: field[timestamps] for name, field in self.get_timestamp_fields().items()})

    def get_timestamp_fields(self) -> dict[str, Any]:
        """Return the fields that have a time axis and are not None, by name."""
        fields = {name: getattr(self, name) for name in _PER_TIMESTAMP_FIELDS}
        return {name: field for name, field in fields.items() if field is not None}

    def get_image_fields(self) -> dict[str, Tensor]:
        """Return the fields that have a value for each image, besides `times`, and are not None, by name."""
        return {name: field for name, field in self.get_timestamp_fields().items() if name in _PER_IMAGE_FIELDS}

    def find_scene_pixels(self) -> Bool[Tensor, "t c h w"] | None:
        """Return the pixels that show neither the ego vehicle nor padding, or None if neither is marked."""
        if self.semantics is None:
            return None if self.is_padding is None else ~self.is_padding
        is_scene = self.semantics != EGO_CLASS
        return is_scene if self.is_padding is None else is_scene & ~self.is_padding

    def remove_labels(self, keep_poses: bool) -> Self:
        """Return only what a model may read at inference."""
        inputs = self.replace(depth=None, semantics=None, boxes=None, has_boxes=None, occupancy=None)
        if keep_poses:
            return inputs
        return inputs.replace(world_from_camera=None, world_from_vehicle=None, global_from_world=None)

    @classmethod
    def stack(cls, items: list[Self]) -> Self:
        """Add a batch dimension, padding the boxes to the largest count."""
        batch = super().stack([item.replace(boxes=None, held_out=None) for item in items])
        if items[0].boxes is not None:
            batch.boxes = Boxes.stack([item.boxes for item in items])  # type: ignore[misc]
        if items[0].held_out is not None:
            batch.held_out = cls.stack([item.held_out for item in items])  # type: ignore[misc]
        return batch
