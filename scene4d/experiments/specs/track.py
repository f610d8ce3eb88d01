"""The config of `scene4d track`."""

from scene4d.experiments.specs.base import CommandConfig, Node, UserPath


class TrackConfig(CommandConfig):
    out: UserPath | None
    data: Node
    tracker: Node
    results: UserPath
    subset: bool

    def get_outputs(self) -> tuple[str, ...]:
        return "tracks.json", "metrics.json", "report.html"
