import pickle
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scene4d.datamodules.indoor.benchmarks import OccupancyBenchmark, read_truth
from scene4d.datamodules.indoor.datamodule import BenchmarkScene, IndoorDataModule
from scene4d.utils.errors import UserError
from tests.support.recordings import get_walk, map_poses, write_sequence_directory


def write_ground_truth(path, shape=(3, 4, 2), protocol=4, **changes):
    centres = np.moveaxis(np.indices(shape), 0, -1) * 0.08 + (-1.5, 2, 0.3)
    labels = np.arange(np.prod(shape)).reshape(shape) % 3
    content = {"scene_dim": list(map(np.int32, shape)), "global_labels": labels, "global_pts": centres.astype("f4")}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(content | changes, protocol))
    return centres, labels


@given(st.tuples(st.integers(2, 30), st.integers(1, 9), st.integers(1, 9)), st.integers(2, 5))
def test_grid_is_recovered_from_its_centres(tmp_path_factory, shape, protocol):
    path = tmp_path_factory.mktemp("truth") / "a.pkl"
    centres, labels = write_ground_truth(path, shape, protocol)

    ground_truth = read_truth(path)

    np.testing.assert_allclose(ground_truth.grid.compute_centres(), centres, atol=1e-5)
    np.testing.assert_array_equal(ground_truth.labels, labels)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"extra": Fraction(1, 3)}, "only NumPy arrays"), ({"global_pts": np.ones((3, 4, 2, 3))}, "not a regular grid")],
)
def test_other_pickles_are_refused(tmp_path, changes, message):
    write_ground_truth(tmp_path / "a.pkl", **changes)
    with pytest.raises(UserError, match=message):
        read_truth(tmp_path / "a.pkl")


def test_scenes_come_from_the_ground_truth_or_a_list(tmp_path):
    for scene in ("room0", "office1"):
        write_ground_truth(tmp_path / f"Replica_OCC/global_occ_package/{scene}.pkl")
        (tmp_path / "Replica_OCC/sequences" / scene).mkdir(parents=True)
    list_path = tmp_path / "list.txt"
    list_path.write_bytes(b"# mini\r\nroom0\r\n\r\n")

    assert OccupancyBenchmark(tmp_path, "ab").scenes == ["office1", "room0"]
    assert OccupancyBenchmark(tmp_path, "ab", scenes_file=list_path).scenes == ["room0"]
    with pytest.raises(UserError, match="Did you mean room0"):
        OccupancyBenchmark(tmp_path, "ab", scenes=["room_0"])
    with pytest.raises(UserError, match="not both"):
        OccupancyBenchmark(tmp_path, "ab", scenes=["room0"], scenes_file=list_path)
    with pytest.raises(UserError, match="unknown class 2"):
        OccupancyBenchmark(tmp_path, "a").truth("room0")
    list_path.write_text("# nothing\n")
    with pytest.raises(UserError, match="lists no scene"):
        OccupancyBenchmark(tmp_path, "ab", scenes_file=list_path)


@pytest.mark.parametrize(("invalid_index", "expected_count"), [(2, 2), (None, 4)])
def test_released_protocol_cuts_at_the_first_non_finite_pose(tmp_path, invalid_index, expected_count):
    write_ground_truth(tmp_path / "global_occ_package/a.pkl")
    directory = write_sequence_directory(tmp_path / "sequences/a", get_walk()[:5])
    if invalid_index is not None:
        (directory / f"pose/{invalid_index}.txt").write_text("-inf -inf -inf -inf\n" * 4)
    benchmark = OccupancyBenchmark(tmp_path, "ab")

    frames = BenchmarkScene(benchmark, "a", cut_at_missing_pose=True).open_frames()

    assert [frame.index for frame in frames] == list(frames.poses) == list(range(expected_count))
    assert len(BenchmarkScene(benchmark, "a").open_frames()) == 5


def test_scene_whose_poses_contradict_its_frames_is_refused_until_their_convention_is_set(tmp_path):
    write_ground_truth(tmp_path / "global_occ_package/a.pkl")
    write_sequence_directory(tmp_path / "sequences/a", map_poses(get_walk()[:5], np.linalg.inv))

    with pytest.raises(UserError, match=r"poses\.direction=camera_from_world.*data\.poses"):
        BenchmarkScene(OccupancyBenchmark(tmp_path, "ab"), "a").open_frames()

    benchmark = OccupancyBenchmark(tmp_path, "ab", poses={"direction": "camera_from_world"})
    poses = BenchmarkScene(benchmark, "a").open_frames().poses
    np.testing.assert_allclose(poses[3], get_walk()[3].world_from_camera, atol=1e-6)


@given(st.integers(1, 9), st.integers(1, 5))
def test_each_scene_goes_to_one_rank_and_all_ranks_get_equally_many_batches(scene_count, rank_count):
    scenes = [f"scene{index}" for index in range(scene_count)]
    datamodule = IndoorDataModule(SimpleNamespace(scenes=scenes, classes=()))
    shards = []
    for rank in range(rank_count):
        datamodule.trainer = SimpleNamespace(world_size=rank_count, global_rank=rank)
        shards.append([scene.name for scene in datamodule.test_dataloader()])

    assert sorted(name for shard in shards for name in shard if name) == scenes
    assert len(set(map(len, shards))) == 1
