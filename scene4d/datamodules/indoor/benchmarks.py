"""Indoor occupancy benchmarks: ReplicaOcc and EmbodiedOcc-ScanNet, whose ground truth has one layout."""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import UInt8

from scene4d.datamodules.indoor.checks.recording_check import check_recording
from scene4d.datamodules.indoor.recording_reader import Recording
from scene4d.datamodules.indoor.recordings import open_recording
from scene4d.geometry.grids import VoxelGrid
from scene4d.io.driving import IGNORE_LABEL
from scene4d.io.indoor import Frame
from scene4d.io.occupancy import FREE, OCCUPIED, UNKNOWN, Occupancy
from scene4d.io.pose_convention import PoseConvention
from scene4d.io.text_tables import read_lines
from scene4d.utils.errors import UserError, make_unknown_choice_error

_GROUND_TRUTH_DIRECTORY = "global_occ_package"


class Truth(NamedTuple):
    """A scene's ground-truth occupancy, in the frame of its recording's poses."""

    grid: VoxelGrid
    labels: UInt8[np.ndarray, "x y z"]  # 0 for empty, class index + 1, or 255 for a voxel that is not scored

    def to_occupancy(self, classes: Sequence[str]) -> Occupancy:
        label = np.where(self.labels == IGNORE_LABEL, 0, self.labels)
        state = np.select([label > 0, self.labels == 0], [OCCUPIED, FREE], UNKNOWN).astype(np.uint8)
        return Occupancy(self.grid, state, label, tuple(classes))


class Frames(Protocol):
    """A recording, real or generated."""

    @property
    def times(self) -> list[float]:
        """The time of each frame."""

    @property
    def poses(self) -> dict[int, np.ndarray]:
        """The reference `world_from_camera` by frame index, where there is one."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Frame]: ...


class Benchmark(Protocol):
    """What the `_target_` of an indoor `data` config provides.

    It may also have `check_frames(frames)`, which gets the frames that will be mapped and returns them or raises.
    """

    @property
    def classes(self) -> Sequence[str]: ...
    @property
    def scenes(self) -> Sequence[str]: ...
    def recording(self, scene: str) -> Frames: ...
    def truth(self, scene: str) -> Truth: ...


class OccupancyBenchmark:
    """`root/global_occ_package/<scene>.pkl`, with a recording of any format in `sequences_dir/<scene>`.

    Args:
        root: The benchmark's directory, or the one that holds `Replica_OCC`.
        classes: The names of the labels 1, 2, ...
        sequences_dir: By default `root/sequences`.
        scenes: The scenes to score; by default all that have ground truth.
        scenes_file: A file with one scene per line, instead of `scenes`.
        depth_scale: Stored depth units per metre, instead of each recording's own.
        poses: The arguments of the recordings' `PoseConvention`.
        skip_checks: Whether to use the recordings without testing them against their frames.
    """

    def __init__(
        self,
        root: str,
        classes: Sequence[str],
        sequences_dir: str | None = None,
        scenes: Sequence[str] | str | None = None,
        scenes_file: str | None = None,
        depth_scale: float | None = None,
        poses: Mapping[str, Any] | None = None,
        skip_checks: bool = False,
    ) -> None:
        self.classes = tuple(classes)
        self.depth_scale = depth_scale
        self.pose_convention = PoseConvention.from_settings(poses or {})
        self.skip_checks = skip_checks
        self.root = Path(root).expanduser()
        if not self.root.is_dir():
            raise UserError(f"The directory data.root={self.root} does not exist.")
        if (self.root / "Replica_OCC").is_dir():
            self.root /= "Replica_OCC"
        self.sequences_directory = Path(sequences_dir).expanduser() if sequences_dir else self.root / "sequences"
        self.scenes = self._select_scenes([scenes] if isinstance(scenes, str) else scenes, scenes_file)

    def recording(self, scene: str) -> Recording:
        path = self.sequences_directory / scene
        return open_recording(path, depth_scale=self.depth_scale, poses=self.pose_convention, check=False)

    def check_frames(self, recording: Recording) -> Recording:
        """Check the frames that will be mapped. Their poses align the map with the ground truth, so they must fit."""
        try:
            return recording if self.skip_checks else check_recording(recording, requires_poses=True)
        except UserError as error:
            raise UserError(f"{error} For a benchmark, the keys are data.depth_scale and data.poses.*.") from error

    def truth(self, scene: str) -> Truth:
        path = self.root / _GROUND_TRUTH_DIRECTORY / f"{scene}.pkl"
        ground_truth = read_truth(path)
        max_label = ground_truth.labels[ground_truth.labels != IGNORE_LABEL].max(initial=0)
        if max_label > len(self.classes):
            raise UserError(f"{path} holds the unknown class {max_label}: data.classes has {len(self.classes)} names.")
        return ground_truth

    def _select_scenes(self, scenes: Sequence[str] | None, scenes_file: str | None) -> list[str]:
        available_scenes = sorted(path.stem for path in (self.root / _GROUND_TRUTH_DIRECTORY).glob("[!.]*.pkl"))
        if not available_scenes:
            raise UserError(f"{self.root} holds no ground truth: expected {_GROUND_TRUTH_DIRECTORY}/<scene>.pkl.")
        if scenes_file:
            if scenes is not None:
                raise UserError(f"Set data.scenes={list(scenes)} or data.scenes_file={scenes_file}, not both.")
            scenes = [line for _, line in read_lines(Path(scenes_file).expanduser())]
        if scenes is not None and not scenes:
            raise UserError(f"{f'data.scenes_file={scenes_file}' if scenes_file else 'data.scenes'} lists no scene.")
        selected_scenes = list(dict.fromkeys(map(str, scenes or available_scenes)))
        for scene in selected_scenes:
            if scene not in available_scenes:
                raise make_unknown_choice_error("scene", scene, available_scenes)
        if not any((self.sequences_directory / scene).is_dir() for scene in selected_scenes):
            raise UserError(
                f"The recording {self.sequences_directory / selected_scenes[0]} does not exist. "
                "Set data.sequences_dir= to the directory that holds one recording per scene."
            )
        return selected_scenes


def read_truth(path: Path) -> Truth:
    """Read a pickled dictionary with `global_labels` [X, Y, Z] and the voxel centres `global_pts` [X, Y, Z, 3]."""
    try:
        with path.open("rb") as file:
            content = _ArrayUnpickler(file).load()
        labels = np.asarray(content["global_labels"])
        centres = np.asarray(content["global_pts"], np.float64)
        if labels.ndim != 3 or centres.shape != (*labels.shape, 3) or labels.min() < 0 or labels.max() > IGNORE_LABEL:
            raise ValueError("expected labels [X, Y, Z] from 0 to 255 and centres [X, Y, Z, 3]")
        longest_axis = int(np.argmax(labels.shape))
        length = float(centres[-1, -1, -1, longest_axis] - centres[0, 0, 0, longest_axis])
        voxel_size = round(length / (labels.shape[longest_axis] - 1), 5)
        grid = VoxelGrid(tuple((centres[0, 0, 0] - voxel_size / 2).tolist()), voxel_size, labels.shape)
        if not voxel_size > 0 or not np.abs(grid.compute_centres().numpy() - centres).max() < voxel_size / 10:
            raise ValueError("its voxel centres are not a regular grid along x, y and z")
    except Exception as error:  # a damaged pickle can raise almost any type
        raise UserError(f"Cannot read {path} as ground-truth occupancy: {error}.") from error
    return Truth(grid, labels.astype(np.uint8))


class _ArrayUnpickler(pickle.Unpickler):
    """Builds NumPy arrays and plain containers, and calls nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        constructors = {
            "ndarray": np.ndarray,
            "dtype": np.dtype,
            "_reconstruct": np.zeros(1).__reduce__()[0],
            "_frombuffer": np.zeros(1).__reduce_ex__(5)[0],
            "scalar": np.float64(0).__reduce__()[0],
        }
        if module.partition(".")[0] == "numpy" and name in constructors:
            return constructors[name]
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 stores bytes
            return str.encode
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, but only NumPy arrays are loaded")
