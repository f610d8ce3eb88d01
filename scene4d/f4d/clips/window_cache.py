"""The provenance of `windows_dir`: stored windows are reused only by a run that would predict the same ones."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from scene4d.f4d.checkpoints import Checkpoint
from scene4d.f4d.clips.predictor import ClipPredictor
from scene4d.f4d.clips.serialisation import downsample_images
from scene4d.f4d.clips.store import StoredWindow, compute_tensor_checksum, get_window_path
from scene4d.io.files import read_json
from scene4d.io.provenance import Provenance, claim_directory, fingerprint_values, read_provenance
from scene4d.utils.errors import UserError
from scene4d.utils.validation import validate_data

_RELEASE_0_1_RECORD = "made_with.json"
_RELEASE_0_1_CHECKSUM_VALUES = 256
_MAX_IMAGE_DIFFERENCE = 1  # grey levels; JPEG decoders and resizing round differently between machines


class WindowCache:
    """A directory with one subdirectory of windows for each clip. Several processes may fill different clips."""

    def __init__(
        self, directory: Path, predictor: ClipPredictor, checkpoint: Checkpoint, settings: Mapping[str, Any]
    ) -> None:
        """Check the windows in `directory` against the weights and settings, and record those.

        Args:
            directory: Created if necessary.
            predictor: Its options are part of the record.
            checkpoint: The checkpoint of the predictor's model.
            settings: The other config keys that determine the windows, such as `data`. Data is compared by content,
                clip by clip, so they should not include its location.
        """
        if (directory / "config.yaml").exists():  # it has a provenance record and a lock of its own
            raise UserError(f"windows_dir={directory} is a run directory. Did you mean {directory / 'windows'}?")
        self.directory = directory
        self.predictor = predictor
        self._settings = {**predictor.options.to_dict(), **settings, "cameras": predictor.source.camera_names}
        model_description = checkpoint.architecture.to_dict(), checkpoint.spec.to_dict(), checkpoint.tasks
        self._weights = fingerprint_values(compute_tensor_checksum(checkpoint.weights), model_description)
        current = Provenance.create(self._settings, {"weights": self._weights})
        migrated = self._migrate_release_0_1_record(current, checkpoint)
        with claim_directory(directory, current, "*/*.safetensors", "Choose another out= or windows_dir=.", migrated):
            pass

    @contextmanager
    def claim_clip(self, clip_index: int, directory: Path) -> Iterator[None]:
        """Lock one clip's `directory`, after checking that its windows were made from the clip as it is now."""
        inputs = {"weights": self._weights, **self.predictor.source.compute_clip_fingerprint(clip_index)}
        current = Provenance.create(self._settings, inputs)
        advice = "Delete that directory to predict the clip again, or choose another out= or windows_dir=."
        migrated = None
        if (self.directory / _RELEASE_0_1_RECORD).exists() and read_provenance(directory) is None:
            self._validate_release_0_1_windows(clip_index, directory, advice)
            migrated = current
        with claim_directory(directory, current, "*.safetensors", advice, migrated):
            yield

    def _migrate_release_0_1_record(self, current: Provenance, checkpoint: Checkpoint) -> Provenance | None:
        """Return `current` with the values that `made_with.json` holds, or None if there is no such file."""
        path = self.directory / _RELEASE_0_1_RECORD
        if not path.exists() or read_provenance(self.directory) is not None:
            return None
        stored = {"fp8": False, "causal": False} | validate_data(dict[str, Any], read_json(path), path)
        settings = {key: stored.get(key, value) for key, value in current.settings.items()}
        if "data._target_" in settings:  # its module may have moved; the windows are compared with the data instead
            settings["data._target_"] = current.settings["data._target_"]
        has_same_weights = stored.get("weights") == _compute_release_0_1_checksum(checkpoint.weights)
        return Provenance(settings=settings, inputs=current.inputs if has_same_weights else {"weights": "other"})

    def _validate_release_0_1_windows(self, clip_index: int, directory: Path, advice: str) -> None:
        """Compare windows that have no fingerprints with the data, by the copies of their inputs that they hold."""
        clip = self.predictor.source.clips[clip_index]
        frames = self.predictor.options.select_frames(clip)
        for index, span in enumerate(self.predictor.options.plan_windows(clip)):
            if (path := get_window_path(directory, index)).exists():
                changed_input = self._find_changed_input(StoredWindow(path), clip_index, frames[span.start : span.stop])
                if changed_input:
                    raise UserError(f"The {changed_input} changed after the windows in {directory} were made. {advice}")

    def _find_changed_input(self, window: StoredWindow, clip_index: int, frames: list[int]) -> str | None:
        if window.read("frames").tolist() != frames:
            return "frames"
        sample = self.predictor.source.load(clip_index, frames, self.predictor.model.architecture.image_size, ())
        camera = sample.dense_camera
        if not (
            _is_close(window.camera.intrinsics, camera.intrinsics)
            and _is_close(window.camera.distortion, camera.distortion)
        ):
            return "calibration"
        if "true_poses" in window.names and sample.global_from_world is not None:
            assert sample.world_from_camera is not None
            if not _is_close(window.read("true_poses"), sample.global_from_world @ sample.world_from_camera.double()):
                return "calibration, camera order or poses"
        vehicle_from_grid = torch.eye(4) if sample.vehicle_from_grid is None else sample.vehicle_from_grid
        if "occ" in self.predictor.model.tasks and not _is_close(window.read("vehicle_from_grid"), vehicle_from_grid):
            return "frame of the occupancy grid"
        if "colours" in window.names:
            difference = window.read("colours").short() - torch.stack([*map(downsample_images, sample.images)]).short()
            if (difference.abs() > _MAX_IMAGE_DIFFERENCE).float().mean() > 1e-3:
                return "images"
        return None


def _is_close(stored: Tensor, current: Tensor) -> bool:
    return stored.shape == current.shape and torch.allclose(stored.double(), current.double(), rtol=0, atol=1e-3)


def _compute_release_0_1_checksum(weights: Mapping[str, Tensor]) -> int:
    leading_values = [weights[name].flatten()[:_RELEASE_0_1_CHECKSUM_VALUES].float() for name in sorted(weights)]
    return zlib.crc32(torch.cat(leading_values).numpy().tobytes())
