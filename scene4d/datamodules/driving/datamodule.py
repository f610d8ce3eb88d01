"""The LightningDataModule of driving datasets."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from pytorch_lightning import LightningDataModule

from scene4d.datamodules.driving.augment import Augmentation
from scene4d.datamodules.driving.camera_order import reorder_cameras
from scene4d.datamodules.driving.loaders import EvaluationLoader, TrainingLoader, make_evaluation_loader
from scene4d.datamodules.driving.mixing import merge_label_specs
from scene4d.datamodules.driving.source import DrivingSource, LabelKind
from scene4d.datamodules.driving.validation import validate_sources
from scene4d.datamodules.driving.window_datasets import (
    TrainingBatchDataset,
    ValidationWindowDataset,
    WeightedSources,
    WindowConfig,
)
from scene4d.io.driving import LabelSpec
from scene4d.utils.errors import UserError
from scene4d.utils.threads import CORE_COUNT

_MIN_GPU_WORKERS = 2
_MAX_GPU_WORKERS = 12


@dataclass(frozen=True)
class DataRequirements:
    """What a LightningModule needs from the data; it returns this from `get_data_requirements()`.

    Attributes:
        train_windows: The windows to train on.
        evaluation_windows: The windows to validate and test on.
        tasks: The tasks that the training data must have labels for.
        extra_labels: Further labels that the training data must have.
        adapt_source: Returns a source in the model's camera order and occupancy frame.
    """

    train_windows: WindowConfig
    evaluation_windows: WindowConfig
    tasks: Collection[str] = ()
    extra_labels: Collection[LabelKind] = ()
    adapt_source: Callable[[DrivingSource], DrivingSource] | None = dataclasses.field(default=None, compare=False)


class DrivingDataModule(LightningDataModule):
    """Random training windows from one source or a weighted mix, and evaluation windows that cover a split.

    The image size, window length and labels come from the Trainer's module. Without a Trainer, call `configure` first.
    An epoch has as many windows as the training sources have keyframes.

    Args:
        train: A source, or sources with their sampling weights.
        validation: The source for `validate`, and by default for `test` and `predict`.
        test: The source for `test` and `predict`.
        batch_size: Training windows per rank.
        augmentation: Applied to training windows.
        seed: Selects the sequence of training batches.
        class_balance: The fraction of training windows that is drawn for a uniformly chosen box class.
        evaluation_window: Timestamps per evaluation window; by default the training window's.
        evaluation_overlap: Timestamps shared by consecutive evaluation windows.
        num_workers: Loader processes per rank; by default 2 to 12 on a GPU, depending on the cores, and 0 on the CPU.
        worker_init_fn: Passed to each `DataLoader`.
    """

    def __init__(
        self,
        train: DrivingSource | WeightedSources | None = None,
        validation: DrivingSource | None = None,
        test: DrivingSource | None = None,
        *,
        batch_size: int = 1,
        augmentation: Augmentation = Augmentation(),  # noqa: B008 (it is frozen)
        seed: int = 0,
        class_balance: float = 0.0,
        evaluation_window: int | None = None,
        evaluation_overlap: int = 1,
        num_workers: int | None = None,
        worker_init_fn: Callable[[int], None] | None = None,
    ) -> None:
        super().__init__()
        self.train_sources: WeightedSources = []
        if train is not None:
            self.train_sources = train if isinstance(train, Sequence) else [(train, 1.0)]
        self.validation_source = validation
        self.test_source = test
        if not self.train_sources and validation is None and test is None:
            raise UserError("DrivingDataModule needs at least one of the sources train, validation and test.")
        self.batch_size = batch_size
        self.augmentation = augmentation
        self.seed = seed
        self.class_balance = class_balance
        self.evaluation_window = evaluation_window
        self.evaluation_overlap = evaluation_overlap
        self.num_workers = num_workers
        self.worker_init_fn = worker_init_fn
        self.train_dataset: TrainingBatchDataset | None = None
        self.validation_dataset: ValidationWindowDataset | None = None
        self.test_dataset: ValidationWindowDataset | None = None
        self._requirements: DataRequirements | None = None

    @property
    def spec(self) -> LabelSpec:
        """The labels of the training sources, which size a model's heads; without them, those of the other source."""
        if self.train_sources:
            return merge_label_specs([source.spec for source, _ in self.train_sources])
        return next(source.spec for source in (self.validation_source, self.test_source) if source is not None)

    def setup(self, stage: str) -> None:
        module = self.trainer.lightning_module if self.trainer else None
        if module is not None and hasattr(module, "get_data_requirements"):
            self.configure(module.get_data_requirements())  # type: ignore[operator]

    def configure(self, requirements: DataRequirements) -> None:
        """Validate the sources' rigs and labels, and build the datasets."""
        if requirements == self._requirements:
            return
        adapt_source = requirements.adapt_source or (lambda source: source)
        train_sources = [(adapt_source(source), weight) for source, weight in self.train_sources]
        if train_sources:
            self.train_dataset = TrainingBatchDataset(
                train_sources,
                requirements.train_windows,
                self.batch_size,
                self.augmentation,
                self.seed,
                self.class_balance,
            )
            validate_sources(self.train_dataset.sampled_sources, requirements.tasks, requirements.extra_labels)
        window_config = dataclasses.replace(
            requirements.evaluation_windows,
            length=self.evaluation_window or requirements.evaluation_windows.length,
            overlap=self.evaluation_overlap,
        )

        def build_evaluation_dataset(source: DrivingSource | None) -> ValidationWindowDataset | None:
            if source is None:
                return None
            for train_source, _ in reversed(train_sources):
                source = reorder_cameras(source, train_source.camera_names)
            source = adapt_source(source)
            validate_sources([source])
            return ValidationWindowDataset(source, window_config)

        self.validation_dataset = build_evaluation_dataset(self.validation_source)
        self.test_dataset = build_evaluation_dataset(self.test_source) or self.validation_dataset
        self._requirements = requirements

    def train_dataloader(self) -> TrainingLoader:
        if self.train_dataset is None:
            raise self._make_missing_dataset_error("train")
        return TrainingLoader(self.train_dataset, self.trainer, **self._get_loader_options())

    def val_dataloader(self) -> EvaluationLoader | list[EvaluationLoader]:
        if self.validation_dataset is None:
            if self.trainer is not None and self.trainer.state.fn == "fit":
                return []
            raise self._make_missing_dataset_error("validation")
        return self._make_evaluation_loader(self.validation_dataset)

    def test_dataloader(self) -> EvaluationLoader:
        if self.test_dataset is None:
            raise self._make_missing_dataset_error("test")
        return self._make_evaluation_loader(self.test_dataset)

    def predict_dataloader(self) -> EvaluationLoader:
        return self.test_dataloader()

    def _make_evaluation_loader(self, dataset: ValidationWindowDataset) -> EvaluationLoader:
        limit_workers = self.num_workers is None
        return make_evaluation_loader(dataset, self.trainer, limit_workers=limit_workers, **self._get_loader_options())

    def _get_loader_options(self) -> dict[str, Any]:
        uses_gpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        worker_count = self.num_workers
        if worker_count is None:
            worker_count = 0  # on the CPU the model needs the cores
            if self.trainer is not None and uses_gpu:
                spare_core_count = CORE_COUNT // self.trainer.num_devices - 1
                worker_count = min(max(spare_core_count, _MIN_GPU_WORKERS), _MAX_GPU_WORKERS)
        return {"num_workers": worker_count, "pin_memory": uses_gpu, "worker_init_fn": self.worker_init_fn}

    def _make_missing_dataset_error(self, parameter: str) -> UserError:
        if self._requirements is None:
            return UserError(
                "Call configure(module.get_data_requirements()) before using the loaders without a Trainer."
            )
        return UserError(f"DrivingDataModule was built with {parameter}=None, so it has no {parameter} loader.")
