"""The config of `scene4d eval`."""

from collections.abc import Iterable
from typing import ClassVar, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from scene4d.experiments.specs.base import MissingKeyError
from scene4d.experiments.specs.freeocc import FreeOccSettings, get_unused_indoor_eval_keys
from scene4d.experiments.specs.model import CompileMode
from scene4d.experiments.specs.trainer import TrainerCommandConfig
from scene4d.utils.validation import Schema

_FREEOCC_KEYS = ("mode", "device", "mapper", "slam", "semantics", "projection", "trainer.limit_test_batches")
_FOUNDATION4D_KEYS = (
    *("checkpoint", "extra_heads", "attention", "compile", "fp8", "poses", "tracks", "rig", "validation"),
    *("image_size", "causal"),
    *("loader.workers", "trainer.limit_val_batches", "trainer.precision", "trainer.inference_mode"),
)
_TRAINING_ARGUMENTS = (
    *("max_epochs", "min_epochs", "max_steps", "min_steps", "max_time", "limit_train_batches", "overfit_batches"),
    *("val_check_interval", "check_val_every_n_epoch", "num_sanity_val_steps", "accumulate_grad_batches"),
    *("gradient_clip_val", "gradient_clip_algorithm", "limit_predict_batches"),
)


class EvalLoaderConfig(Schema):
    """The key `loader`."""

    workers: NonNegativeInt | None


class EvalConfig(TrainerCommandConfig, FreeOccSettings):
    """See `configs/eval.yaml`."""

    RESUMABLE_KEYS: ClassVar[tuple[str, ...]] = (*TrainerCommandConfig.RESUMABLE_KEYS, "compile")
    OUT_OF_MEMORY_ADVICE: ClassVar[str] = (
        "For Foundation4D, lower validation.window; for FreeOcc, raise mapper.spacing."
    )

    compile: CompileMode
    fp8: bool
    image_size: tuple[PositiveInt, PositiveInt] | None
    causal: bool
    loader: EvalLoaderConfig

    @property
    def is_indoor(self) -> bool:
        """Whether the data is an indoor benchmark for FreeOcc, rather than a driving dataset for Foundation4D."""
        return self.data.get("domain") == "indoor"

    @model_validator(mode="after")
    def _require_checkpoint(self) -> Self:
        if not self.is_indoor and self.checkpoint is None:
            raise MissingKeyError("scene4d eval needs checkpoint=FILE for a driving dataset.")
        return self

    def get_outputs(self) -> Iterable[str]:
        results = ["scenes"] if self.is_indoor else ["detections.json", "detections.bin"]
        return ("metrics.json", "report.html", "logs", *results)

    def get_unused_keys(self) -> dict[str, str]:
        unused_keys = {f"trainer.{name}": "in evaluation" for name in _TRAINING_ARGUMENTS}
        if self.is_indoor:
            unused_keys |= get_unused_indoor_eval_keys(self, self.data)
            return unused_keys | dict.fromkeys(_FOUNDATION4D_KEYS, "with an indoor benchmark")
        if self.causal:
            unused_keys |= dict.fromkeys(("validation.overlap", "extra_heads"), "with causal=true")
        return unused_keys | dict.fromkeys(_FREEOCC_KEYS, "with a driving dataset")
