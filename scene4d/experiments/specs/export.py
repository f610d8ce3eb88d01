"""The config of `scene4d export`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from scene4d.experiments.specs.base import CommandConfig, UserPath

Format = Literal["mesh", "esdf", "objects"]
VoxelSize = Annotated[float, Field(ge=0.005, le=2)]


class ExportConfig(CommandConfig):
    RESUMABLE_KEYS = ("device",)
    OUT_OF_MEMORY_ADVICE = "Choose a larger voxel_size or mesh_voxel_size."

    out: UserPath | None
    map: UserPath
    formats: Annotated[list[Format], Field(min_length=1)] | None
    frame: Literal["trajectory", "floor"]
    voxel_size: VoxelSize | None
    mesh_voxel_size: VoxelSize | None
    classes: Annotated[list[str], Field(min_length=1)] | None
    up: Annotated[list[float], Field(min_length=3, max_length=3)] | None
    camera_height: PositiveFloat | None
    device: str

    @property
    def occupancy_path(self) -> Path | None:
        """The `occupancy.npz` that `scene4d map` wrote from this map, if there is one."""
        directory = self.map.parent if self.map.name == "map.safetensors" else self.map
        path = directory / "occupancy.npz"
        return path if path.is_file() else None

    def get_outputs(self) -> tuple[str, ...]:
        return ("mesh.ply", "esdf.npz", "objects.json", "metrics.json", "report.html")

    def get_inputs(self) -> dict[str, Path]:
        return super().get_inputs() | ({"map.occupancy": path} if (path := self.occupancy_path) else {})

    def get_unused_keys(self) -> dict[str, str]:
        unused: dict[str, str] = {}
        if self.frame != "floor":
            unused |= dict.fromkeys(("up", "camera_height"), "unless frame=floor")
        if self.formats and "mesh" not in self.formats:
            unused |= dict.fromkeys(("mesh_voxel_size", "classes"), "without mesh in formats")
        if self.formats and "esdf" not in self.formats:
            unused["voxel_size"] = "without esdf in formats"
        return unused
