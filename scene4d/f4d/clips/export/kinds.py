"""The choices of `export=`. Config validation imports this module, so it imports no torch."""

from typing import NamedTuple


class ExportKind(NamedTuple):
    """The task that an export needs, and the file or directory that it writes."""

    task: str
    output_name: str


EXPORT_KINDS = {
    "depth": ExportKind("geo", "depth"),
    "points": ExportKind("geo", "points.ply"),
    "occupancy": ExportKind("occ", "occupancy.npz"),
    "gaussians": ExportKind("gs", "gaussians.ply"),
    "occupancy_frames": ExportKind("occ", "occupancy"),
    "video": ExportKind("gs", "render.mp4"),
    "images": ExportKind("gs", "renders"),
    "colmap": ExportKind("geo", "colmap"),
    "ncore": ExportKind("geo", "ncore"),
}
USUAL_EXPORTS = ("depth", "points", "occupancy", "gaussians")  # what `usual` stands for, where the model has the task
