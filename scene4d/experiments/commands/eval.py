"""`scene4d eval`: score Foundation4D on a driving dataset, or FreeOcc on an indoor benchmark."""

from pathlib import Path

from scene4d.datamodules.driving.datamodule import DrivingDataModule
from scene4d.experiments.builders import TrainedModel, build_extra_heads
from scene4d.experiments.driving_evaluation import evaluate_model, validate_evaluation_setup
from scene4d.experiments.sources import make_source
from scene4d.experiments.specs.eval import EvalConfig
from scene4d.f4d.causal import CAUSAL_CHUNK_LENGTH
from scene4d.f4d.checkpoints import read_checkpoint


def run(config: EvalConfig, output_directory: Path) -> None:
    if config.is_indoor:
        from scene4d.experiments.indoor import evaluation  # FreeOcc's imports take seconds

        evaluation.run(config, output_directory)
        return
    assert config.checkpoint is not None
    source = make_source(config.data)
    checkpoint = read_checkpoint(config.checkpoint).with_image_size(config.image_size)
    model = checkpoint.build_model(build_extra_heads(config), share_weights=True)
    model.set_runtime(config.attention, compile=config.compile, fp8=config.fp8)
    validate_evaluation_setup(config, model, source)
    trained = TrainedModel(model, checkpoint.training_data)
    window_length = config.validation.window or checkpoint.window_length
    del checkpoint  # the file's pages are released once the weights are on the GPU
    # A causal batch holds the context of its first scored keyframe, and then several windows' last keyframes.
    datamodule = DrivingDataModule(
        validation=source,
        evaluation_window=window_length + CAUSAL_CHUNK_LENGTH if config.causal else window_length,
        evaluation_overlap=window_length if config.causal else config.validation.overlap,
        num_workers=config.loader.workers,
    )
    evaluate_model(config, output_directory, trained, datamodule, window_length, causal=config.causal)
