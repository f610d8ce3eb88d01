"""What the checks of a recording found."""

from dataclasses import dataclass
from typing import Any

_DEPTH_SCALE_SOURCES = {
    "layout": "usual for this layout",
    "file": "stated by the recording",
    "setting": "set by depth_scale=",
    "poses": "determined from the poses",
}


@dataclass(frozen=True)
class CheckReport:
    depth_scale: float | None = None  # stored units per metre; None if depth is not used
    depth_scale_source: str = "layout"  # a key of `_DEPTH_SCALE_SOURCES`
    is_depth_scale_confirmed: bool = False  # by the translations of metric poses
    depth_agreement: float | None = None  # the median fraction of overlapping depths that agree; None if untested
    pair_count: int = 0  # pairs of frames that were compared
    are_poses_tested: bool = False  # whether the pairs were compared under the poses, or else under the observed motion
    pose_error: str | None = None  # why the recording's own poses were left out
    is_skipped: bool = False

    def to_protocol(self) -> dict[str, Any]:
        """Return the entries for the `protocol` of `metrics.json`."""
        protocol: dict[str, Any] = {}
        if self.depth_scale is not None:
            protocol["depth scale"] = self.depth_scale
            protocol["depth scale source"] = self._describe_depth_scale_source()
            protocol["depth agreement"] = None if self.depth_agreement is None else round(self.depth_agreement, 3)
        if self.is_skipped:
            protocol["input checks"] = "skipped"
        if self.pose_error:
            protocol["reference poses"] = f"not used. {self.pose_error}"
        return protocol

    def format_summary(self) -> str:
        """Return one line for the log."""
        if self.depth_scale is None:
            return f"The poses agree with the images in {self.pair_count} pairs." if self.are_poses_tested else ""
        summary = f"Depth scale: {self.depth_scale:g} units per metre ({self._describe_depth_scale_source()})."
        if self.depth_agreement is None:
            reason = "skip_checks=true" if self.is_skipped else "too few frames could be compared"
            return f"{summary} Depth agreement: not measured ({reason})."
        motion = "the poses" if self.are_poses_tested else "the observed motion"
        return f"{summary} Depth agreement: {self.depth_agreement:.0%} in {self.pair_count} pairs, under {motion}."

    def _describe_depth_scale_source(self) -> str:
        is_confirmed = self.is_depth_scale_confirmed and self.depth_scale_source != "poses"
        return _DEPTH_SCALE_SOURCES[self.depth_scale_source] + ", confirmed by the poses" * is_confirmed
