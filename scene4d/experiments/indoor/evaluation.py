"""`scene4d eval` on an indoor benchmark: build the data, the module and the trainer, and test."""

from pathlib import Path
from typing import Any

import torch

from scene4d.datamodules.generated.room import Rooms
from scene4d.datamodules.indoor.benchmarks import Benchmark
from scene4d.datamodules.indoor.datamodule import BenchmarkScene, IndoorDataModule
from scene4d.experiments.config.instantiate import instantiate_target
from scene4d.experiments.indoor.factory import (
    build_mapper,
    build_semantics,
    build_slam,
    describe_projection,
    substitute_scene,
)
from scene4d.experiments.indoor.scene_results import SceneWriter, read_scene_results
from scene4d.experiments.specs.base import Node
from scene4d.experiments.specs.eval import EvalConfig
from scene4d.experiments.specs.freeocc import IndoorDataSettings
from scene4d.experiments.trainer_factory import build_trainer
from scene4d.freeocc.evaluation import ALIGNMENT_DESCRIPTIONS, MAIN_RULE, validate_scored_classes
from scene4d.freeocc.mapper import Mapper
from scene4d.freeocc.module import FreeOccModule
from scene4d.freeocc.projection.rules import Paper, Released, Rule, Widened
from scene4d.freeocc.semantics.interface import Semantics
from scene4d.io.files import write_metrics
from scene4d.report.console import print_metrics
from scene4d.report.page import write_report
from scene4d.training.trainer import translate_trainer_errors
from scene4d.utils.errors import UserError

_MAX_FIGURE_COUNT = 8


def run(config: EvalConfig, output_directory: Path) -> None:
    settings = IndoorDataSettings.from_node(config.data)
    benchmark = _build_benchmark(config.data, settings)
    datamodule = IndoorDataModule(benchmark, settings.cut_at_missing_pose)
    scenes_directory = output_directory / "scenes"
    module = FreeOccModule(
        build_mapper=_MapperFactory(config, isinstance(benchmark, Rooms)),
        rules=_build_rules(config.projection, keeps_scales=settings.saved_dir is not None),
        scored_classes=settings.scored,
        top_k=settings.top_k or (),
        alignment=settings.alignment,
        saved_directory=settings.saved_dir,
        completed_results=read_scene_results(scenes_directory, benchmark.scenes),
    )
    writer = SceneWriter(scenes_directory, benchmark.scenes[:_MAX_FIGURE_COUNT])
    trainer = build_trainer(config, output_directory, [writer], precision="32-true", inference_mode=False)
    with translate_trainer_errors():
        trainer.test(module, datamodule=datamodule, verbose=False)
    if not trainer.is_global_zero:
        return
    if not module.metrics:
        failures = (result.failure for result in module.scene_results.values())
        raise UserError(f"No scene could be scored. {next(failures, 'trainer.limit_test_batches selects none.')}")
    protocol = _make_protocol(config, settings, benchmark, module)
    write_metrics(output_directory, module.metrics, protocol)
    write_report(output_directory, "FreeOcc", module.metrics, protocol, writer.figures)
    print_metrics(output_directory, module.metrics)


def _build_benchmark(data: Node, settings: IndoorDataSettings) -> Benchmark:
    arguments = {key: value for key, value in data.items() if key not in IndoorDataSettings.model_fields}
    benchmark = instantiate_target(arguments)
    validate_scored_classes(settings.scored, benchmark.classes)
    if max(settings.top_k or [0]) > len(benchmark.classes):
        raise UserError(f"data.top_k={settings.top_k} exceeds the benchmark's {len(benchmark.classes)} classes.")
    return benchmark


def _build_rules(projection: Node, keeps_scales: bool) -> dict[str, Rule]:
    """Return the configured rule and each built-in one. The configured rule stands for the built-in one of its type."""
    main_rule = instantiate_target(projection)
    released_rule = Released(scale=None) if keeps_scales else Released()
    rules: dict[str, Rule] = {"_default": Widened(), "_paper": Paper(), "_released": released_rule}
    rules = {suffix: main_rule if type(rule) is type(main_rule) else rule for suffix, rule in rules.items()}
    return {MAIN_RULE: main_rule} | rules


class _MapperFactory:
    """Builds a new mapper for each scene. The semantics, which may hold networks, are reused unless a path changes."""

    def __init__(self, config: EvalConfig, is_generated: bool) -> None:
        self._config = config
        self._is_generated = is_generated
        self._semantics: Semantics | None = None
        self._semantics_node: Node | None = None

    def __call__(self, scene: BenchmarkScene, trainer_device: torch.device) -> Mapper:
        config = self._config
        device = trainer_device if config.device == "auto" else config.device
        semantics_node = substitute_scene(config.semantics or {}, str(scene.name))
        if semantics_node != self._semantics_node:
            self._semantics = build_semantics(semantics_node, device, self._is_generated)
            self._semantics_node = semantics_node
        slam = build_slam(substitute_scene(config.slam, str(scene.name)), config.mode, device)
        return build_mapper(config, self._semantics, device, slam, classes=scene.classes if self._semantics else None)


def _make_protocol(
    config: EvalConfig, settings: IndoorDataSettings, benchmark: Benchmark, module: FreeOccModule
) -> dict[str, Any]:
    results = module.scene_results
    protocol: dict[str, Any] = {
        "benchmark": "generated rooms" if isinstance(benchmark, Rooms) else _get_benchmark_name(config.data),
        "scenes": list(results),
        "failed scenes": {scene: result.failure for scene, result in results.items() if result.failure},
        "frames": "before the first without a pose, or else all but the last"
        if settings.cut_at_missing_pose
        else "all",
    }
    if settings.saved_dir is not None:
        protocol["scored Gaussians"] = str(settings.saved_dir)
    else:
        protocol["mode"] = config.mode
    mapped_protocols = {scene: result.protocol for scene, result in results.items() if result.failure is None}
    for key in dict.fromkeys(key for entries in mapped_protocols.values() for key in entries):
        values = {scene: entries.get(key) for scene, entries in mapped_protocols.items()}
        first_value, *other_values = values.values()
        protocol[key] = first_value if all(value == first_value for value in other_values) else values
    if config.data.get("skip_checks"):
        protocol["input checks"] = "skipped"
    protocol |= describe_projection(config.projection)
    return protocol | {
        "alignment": ALIGNMENT_DESCRIPTIONS[settings.alignment],
        "masks": "every voxel whose truth is not 255; unknown counts as empty; counts are pooled over scenes",
        "classes": list(benchmark.classes),
        "classes in mIoU": validate_scored_classes(settings.scored, benchmark.classes),
    }


def _get_benchmark_name(data: Node) -> str:
    """A user's own benchmark need not have a `root`."""
    return str(data.get("root") or data["_target_"])
