"""The per-scene files of an indoor `eval`, from which an interrupted run resumes."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch.distributed as dist
from pytorch_lightning import Callback, LightningModule, Trainer

from scene4d.freeocc.evaluation import SceneResult
from scene4d.freeocc.module import SceneOutput
from scene4d.io.files import read_json, write_text
from scene4d.io.occupancy import write_occupancy
from scene4d.report.maps import draw_occupancy_comparison
from scene4d.report.page import FigureImage
from scene4d.utils.validation import Schema, validate_data

_RESULT_FILE = "result.json"


class _StoredResult(Schema):
    version: Literal[1]
    classes: tuple[str, ...]
    confusions: dict[str, list[list[list[int]]]]
    metrics: dict[str, float]
    has_labels: bool
    protocol: dict[str, Any]


class SceneWriter(Callback):
    """Writes `<scene>/occupancy.npz` and `result.json` in `directory` as each scene is scored.

    Attributes:
        figures: A comparison with the ground truth for each of `illustrated_scenes`, from all ranks once the test ends.
    """

    def __init__(self, directory: Path, illustrated_scenes: Iterable[str]) -> None:
        self.figures: dict[str, FigureImage] = {}
        self._directory = directory
        self._illustrated_scenes = set(illustrated_scenes)

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *args: Any, **kwargs: Any
    ) -> None:
        if not isinstance(outputs, SceneOutput):
            return
        write_occupancy(self._directory / outputs.name / "occupancy.npz", outputs.occupancy)
        write_scene_result(self._directory / outputs.name, outputs.result)
        if outputs.name in self._illustrated_scenes:
            expected = outputs.ground_truth.to_occupancy(outputs.result.classes)
            figure = draw_occupancy_comparison(outputs.reference_poses, outputs.occupancy, expected)
            self.figures[f"{outputs.name}: the map (left) and the ground truth (right)"] = figure

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.world_size > 1:
            rank_figures: list[Any] = [None] * trainer.world_size
            dist.all_gather_object(rank_figures, self.figures)
            self.figures = {caption: figure for figures in rank_figures for caption, figure in figures.items()}
        self.figures = dict(sorted(self.figures.items()))


def write_scene_result(scene_directory: Path, result: SceneResult) -> None:
    stored = _StoredResult(
        version=1,
        classes=result.classes,
        confusions={suffix: confusion.tolist() for suffix, confusion in result.confusions.items()},
        metrics={name: value for name, value in result.metrics.items() if np.isfinite(value)},
        has_labels=result.has_labels,
        protocol=result.protocol,
    )
    write_text(scene_directory / _RESULT_FILE, stored.model_dump_json())


def read_scene_results(directory: Path, scenes: Iterable[str]) -> dict[str, SceneResult]:
    """Return the results that `SceneWriter` has stored for `scenes`."""
    results = {}
    for scene in scenes:
        path = directory / scene / _RESULT_FILE
        if path.is_file():
            stored = validate_data(_StoredResult, read_json(path), path)
            confusions = {suffix: np.array(confusion) for suffix, confusion in stored.confusions.items()}
            results[scene] = SceneResult(stored.classes, confusions, stored.metrics, stored.has_labels, stored.protocol)
    return results
