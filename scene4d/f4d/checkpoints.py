"""Checkpoints that rebuild their own model: Lightning files, and Hugging Face style directories and names."""

import dataclasses
import json
import logging
import math
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import huggingface_hub
import safetensors.torch
import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from scene4d.datamodules.driving.nuscenes.occupancy import OpenOccupancy
from scene4d.datamodules.driving.source import DrivingSource
from scene4d.f4d.checkpoint_paths import CONFIG_FILE, WEIGHTS_FILE, resolve_checkpoint_path
from scene4d.f4d.config import ModelConfig
from scene4d.f4d.heads.extra import ExtraHeads
from scene4d.f4d.model import Foundation4D
from scene4d.f4d.training_data import TrainingData
from scene4d.io.driving import LabelSpec
from scene4d.io.files import atomic_write, read_json, wrap_read_errors, write_text
from scene4d.utils.errors import UserError
from scene4d.utils.validation import Schema, validate_data

logger = logging.getLogger(__name__)

VERSION = 1
METADATA_KEY = "scene4d"  # the entry of a Lightning checkpoint that describes the model
_MODEL_TYPE = "foundation4d"

# The keys that every release has stored. A later key may be absent, and its default is then the right value.
_REQUIRED_ARCHITECTURE_KEYS = (
    *("image_size", "encoder", "encoder_options", "layers", "heads", "layer_scale", "cross_attention", "pose_layout"),
    *("pose_width", "pose_blocks", "pose_passes", "dpt_width", "semantics", "decoder_width", "deformable", "queries"),
    *("detection_layers", "denoising_groups", "detection_2d", "lifting", "bev_layers", "cubemap_size"),
)
# Arguments of `timm.create_model` that select weights, files or devices rather than an architecture.
_TIMM_LOADER_OPTION = re.compile(r"pretrained.*|model_name|device|dtype|.*_(path|dir|file)")
# The architecture options whose value is the name of an entry in one of timm's tables.
_TIMM_NAMED_OPTION = re.compile(r"global_pool|pos_embed|weight_init|rope_\w+|\w*(act|norm|attn)_layer")

# Checkpoints of release 0.1.0 do not record the occupancy frame. Only OpenOccupancy's was not the vehicle frame: it is
# that of nuScenes' LIDAR_TOP, whose nominal mount this is.
_NUSCENES_VEHICLE_FROM_LIDAR = ((0, 1, 0, 0.94), (-1, 0, 0, 0), (0, 0, 1, 1.84), (0, 0, 0, 1))


class _SkipInitialisation(TorchFunctionMode):
    """Skips the initialisers of parameters, which take seconds for a large model. Buffers are computed as usual."""

    _FUNCTION_NAMES = ("uniform_", "normal_", "kaiming_uniform_", "erfinv_", "mul_", "add_", "clamp_")

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: tuple = (), keywords: dict[str, Any] | None = None
    ) -> Any:
        keywords = keywords or {}
        target = arguments[0] if arguments else keywords.get("tensor")
        if isinstance(target, nn.Parameter):
            if function.__name__ in self._FUNCTION_NAMES:
                return target
            if function.__name__ == "to" and "memory_format" in keywords:  # there are no values to copy yet
                return torch.empty_like(target, memory_format=keywords["memory_format"])
        return function(*arguments, **keywords)


class _Metadata(Schema):
    """The stored description of a model. The field names are stored keys."""

    version: int
    architecture: dict[str, Any]
    spec: dict[str, Any]
    tasks: Annotated[tuple[str, ...], Field(min_length=1)]
    window: PositiveInt
    training_data: TrainingData | None = None


@dataclass
class Checkpoint:
    """A model's weights and everything that is needed to rebuild it.

    Attributes:
        architecture: The shape of the model.
        spec: The labels that size its heads.
        tasks: The heads that it has.
        window_length: Timestamps per window in its last training stage.
        weights: The model's `state_dict`.
        training_data: The clips, camera order and occupancy frame of its training.
    """

    architecture: ModelConfig
    spec: LabelSpec
    tasks: tuple[str, ...]
    window_length: int
    weights: dict[str, Tensor]
    training_data: TrainingData = field(default_factory=TrainingData)

    def build_model(self, extra_heads: ExtraHeads | None = None, share_weights: bool = False) -> Foundation4D:
        """Return the model in eval mode. A checkpoint names no code, so only the given `extra_heads` are built.

        With `share_weights` the parameters are this checkpoint's own memory-mapped tensors, rather than a copy.
        """
        with _SkipInitialisation():
            model = Foundation4D(self.architecture, self.spec, self.tasks, extra_heads=extra_heads)
        built_prefixes = tuple(f"extra.{name}." for name in model.extra)
        weights = {
            name: tensor
            for name, tensor in self.weights.items()
            if not name.startswith("extra.") or name.startswith(built_prefixes)
        }
        try:
            model.load_state_dict(_convert_like(weights, model) if share_weights else weights, assign=share_weights)
        except RuntimeError as error:
            reason = " ".join(str(error).split())
            raise UserError(f"The checkpoint's weights do not fit the model and its extra heads. {reason}") from error
        return model.eval()

    def with_image_size(self, image_size: tuple[int, int] | None) -> "Checkpoint":
        """Return the same weights for images of another height and width. None keeps the size of the training."""
        if image_size is None:
            return self
        try:
            return dataclasses.replace(self, architecture=dataclasses.replace(self.architecture, image_size=image_size))
        except UserError as error:
            raise UserError(str(error).removeprefix("model.")) from None

    def validate_labels(self, spec: LabelSpec, path: Path) -> None:
        """Refuse to continue training under other labels, even if the shapes fit. `path` is for the error message."""
        for name, value in spec.to_dict().items():
            stored_value = self.spec.to_dict()[name]
            if _convert_lists_to_tuples(value) != _convert_lists_to_tuples(stored_value):
                raise UserError(
                    f"{path} was trained with {name}={stored_value}, but the data now has {value}. "
                    "To fine-tune from it, give it as checkpoint= of a new run."
                )

    def adapt_source(self, source: DrivingSource) -> DrivingSource:
        """Return `source` with its cameras in the training order, and with the model's occupancy frame."""
        return self.training_data.adapt_source(source, self.spec, self.architecture)

    def save_pretrained(self, directory: Path | str) -> None:
        """Write `config.json` and `model.safetensors`, which `read_checkpoint` and `checkpoint=` accept."""
        directory = Path(directory).expanduser()
        metadata = _make_metadata(self.architecture, self.spec, self.tasks, self.window_length, self.training_data)
        weights = {name: tensor.detach().cpu().contiguous() for name, tensor in self.weights.items()}
        with atomic_write(directory / WEIGHTS_FILE) as temporary_path:
            safetensors.torch.save_file(weights, temporary_path, metadata={"format": "pt"})
        write_text(directory / CONFIG_FILE, json.dumps({"model_type": _MODEL_TYPE, **metadata}, indent=2) + "\n")

    def push_to_hub(self, name: str, private: bool = True) -> None:
        """Upload the files of `save_pretrained` to the Hugging Face repository `name`, creating it if necessary."""
        api = huggingface_hub.HfApi()
        with tempfile.TemporaryDirectory() as directory:
            self.save_pretrained(directory)
            repository = api.create_repo(name, private=private, exist_ok=True)
            api.upload_folder(repo_id=repository.repo_id, folder_path=directory)


def load_model(path: Path | str) -> Foundation4D:
    """Return the model of a checkpoint, on the CPU and in eval mode. `path` is as for `read_checkpoint`."""
    return read_checkpoint(path).build_model()


def read_checkpoint(path: Path | str) -> Checkpoint:
    """Read a checkpoint file, a run's directory, a directory from `save_pretrained`, or a Hugging Face name."""
    path = resolve_checkpoint_path(path)
    if not path.is_dir():
        return parse_lightning_checkpoint(read_tensors(path), path)
    config = read_json(path / CONFIG_FILE)
    if not isinstance(config, dict) or config.pop("model_type", None) != _MODEL_TYPE:
        raise UserError(f'{path / CONFIG_FILE} is not a scene4d model: it lacks "model_type": "{_MODEL_TYPE}".')
    return _parse_checkpoint(config, read_tensors(path / WEIGHTS_FILE), path / CONFIG_FILE)


def read_tensors(path: Path) -> dict[str, Any]:
    """Read a safetensors file, or a torch file that holds only tensors and plain values."""
    if not path.is_file():
        raise UserError(f"The checkpoint {path} does not exist.")
    with wrap_read_errors(path, "a file of plain weights"):
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def parse_lightning_checkpoint(stored: Any, path: Path) -> Checkpoint:
    """Return the model part of the contents of a Lightning checkpoint. `path` is for error messages."""
    if not isinstance(stored, dict) or METADATA_KEY not in stored or not isinstance(stored.get("state_dict"), dict):
        raise UserError(f"{path} is not a scene4d checkpoint: it lacks the entries '{METADATA_KEY}' and 'state_dict'.")
    weights = {
        name.removeprefix("model."): tensor
        for name, tensor in stored["state_dict"].items()
        if name.startswith("model.")
    }
    return _parse_checkpoint(stored[METADATA_KEY], weights, path)


def make_checkpoint_metadata(
    model: Foundation4D, window_length: int, training_data: TrainingData | None = None
) -> dict[str, Any]:
    """Return the entry `METADATA_KEY` of a Lightning checkpoint of `model`."""
    return _make_metadata(model.architecture, model.spec, model.tasks, window_length, training_data or TrainingData())


def _convert_like(weights: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Return `weights`, with a converted copy of each whose type or memory layout is not that of the model's tensor."""
    converted = dict(weights)
    for name, expected in model.state_dict().items():
        stored = weights.get(name)
        has_same_shape = isinstance(stored, Tensor) and stored.shape == expected.shape
        if has_same_shape and (weights[name].dtype, weights[name].stride()) != (expected.dtype, expected.stride()):
            converted[name] = expected.copy_(weights[name])
    return converted


def _make_metadata(
    architecture: ModelConfig, spec: LabelSpec, tasks: tuple[str, ...], window_length: int, training_data: TrainingData
) -> dict[str, Any]:
    architecture = dataclasses.replace(
        architecture, encoder_options=_remove_loader_options(architecture.encoder_options)
    )
    return {
        "version": VERSION,
        "architecture": architecture.to_dict(),
        "spec": spec.to_dict(),
        "tasks": tasks,
        "window": window_length,
        "training_data": training_data.model_dump(),
    }


def _parse_checkpoint(stored_metadata: Any, weights: dict[str, Tensor], path: Path) -> Checkpoint:
    version = stored_metadata.get("version") if isinstance(stored_metadata, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise UserError(f"{path} has format version {version}; upgrade scene4d, which reads up to version {VERSION}.")
    metadata = validate_data(_Metadata, stored_metadata, source=path)
    with wrap_read_errors(path, "a scene4d checkpoint"):
        architecture = _parse_architecture(metadata.architecture, path)
        spec = LabelSpec.from_dict(_convert_lists_to_tuples(metadata.spec))
    training_data = metadata.training_data
    if training_data is None:
        is_open_occupancy = spec.grid == OpenOccupancy.grid and spec.occupancy_classes == OpenOccupancy.classes
        training_data = TrainingData(vehicle_from_grid=_NUSCENES_VEHICLE_FROM_LIDAR if is_open_occupancy else None)
    return Checkpoint(architecture, spec, metadata.tasks, metadata.window, weights, training_data)


def _parse_architecture(stored: dict[str, Any], path: Path) -> ModelConfig:
    """Return the stored architecture, which may set only values: it can name no file, repository or code."""
    if missing_keys := [key for key in _REQUIRED_ARCHITECTURE_KEYS if key not in stored]:
        raise UserError(f"{path} lacks the architecture keys {missing_keys}.")
    encoder = stored["encoder"]
    if not isinstance(encoder, str) or not re.fullmatch(r"\w[\w.-]*", encoder):
        raise UserError(f"{path}: architecture.encoder must be the name of a timm model, got {encoder!r}.")
    stored_options = stored.get("encoder_options")
    options = _remove_loader_options(stored_options)
    if options != stored_options:
        ignored_names = sorted(set(stored_options or {}) - set(options or {}))
        logger.warning("%s: ignoring the encoder_options %s, which are not architecture values.", path, ignored_names)
    for name, value in (options or {}).items():
        if not _is_architecture_value(name, value):
            raise UserError(
                f"{path}: encoder_options.{name} must be a finite number, a boolean or a list, got {value!r}."
            )
    architecture = ModelConfig.from_dict(stored | {"encoder_options": options})
    if unknown_keys := sorted(stored.keys() - architecture.to_dict().keys()):
        raise UserError(f"{path} has the unknown architecture keys {unknown_keys}; upgrade scene4d.")
    return architecture


def _remove_loader_options(options: Mapping[str, Any] | None) -> dict[str, Any] | None:
    if options is None:
        return None
    return {name: value for name, value in options.items() if not _TIMM_LOADER_OPTION.fullmatch(name)}


def _is_architecture_value(name: str, value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_finite_number, value))
    if isinstance(value, str):
        return bool(_TIMM_NAMED_OPTION.fullmatch(name) and re.fullmatch(r"\w*", value))
    return value is None or _is_finite_number(value)


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _convert_lists_to_tuples(value: Any) -> Any:
    """Undo JSON's conversion, since specs are hashed and compared."""
    if isinstance(value, dict):
        return {key: _convert_lists_to_tuples(item) for key, item in value.items()}
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list | tuple) else value
