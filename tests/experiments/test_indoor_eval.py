import pickle
import re
import shutil
import signal
import sys

import numpy as np
import pytest
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Timer
from pytorch_lightning.loggers import CSVLogger

from scene4d.datamodules.generated.room import CLASSES, Rooms
from scene4d.datamodules.indoor.datamodule import IndoorDataModule
from scene4d.experiments.config.composition import compose_jobs
from scene4d.freeocc import Mapper
from scene4d.freeocc.module import FreeOccModule
from scene4d.freeocc.slam.given import GivenPoses
from scene4d.io.ply import read_ply, write_ply
from scene4d.io.trajectory import read_trajectory, write_trajectory
from tests.support.commands import SCENE4D_COMMAND, read_metrics, start_process, wait_for_exit
from tests.support.in_process import get_error_message, run_command
from tests.support.rooms import get_small_room, write_sequence

SCENE = "salle à manger"
QUICK_OVERRIDES = ["slam=given", "mapper.update.steps=0", "device=cpu"]
ROOMS_COMMAND = ["eval", "data=rooms", "data.seeds=[1,2,3]", "data.frames=3", "data.width=64", "semantics=none"]
ROOMS_COMMAND += [*QUICK_OVERRIDES, "trainer.accelerator=cpu"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A benchmark of one valid scene and three that fail: without poses, without images, without ground truth."""
    root = tmp_path_factory.mktemp("benchmark")
    sequence = write_sequence(root / "sequences" / SCENE, list(get_small_room())[:6])
    shutil.copytree(sequence, root / "sequences/no_poses", ignore=shutil.ignore_patterns("pose"))
    shutil.copytree(sequence, root / "sequences/no_images", ignore=shutil.ignore_patterns("*.jpg"))
    shutil.copytree(sequence, root / "sequences/no_truth")
    ground_truth = get_small_room().compute_observed_ground_truth(0.16)
    content = {"global_labels": ground_truth.labels, "global_pts": ground_truth.grid.compute_centres().numpy()}
    (root / "global_occ_package").mkdir()
    for scene in (SCENE, "no_poses", "no_images"):
        (root / f"global_occ_package/{scene}.pkl").write_bytes(pickle.dumps(content))
    (root / "global_occ_package/no_truth.pkl").write_bytes(b"damaged")
    return root


@pytest.fixture(scope="module")
def command(root):
    return ["eval", "data=scannet", f"data.root={root}", f"data.classes={list(CLASSES)}", "trainer.accelerator=cpu"]


@pytest.fixture(scope="module")
def rooms_metrics(tmp_path_factory):
    return remove_speed(run_command(*ROOMS_COMMAND, out=tmp_path_factory.mktemp("rooms"))["metrics"])


def remove_speed(metrics):
    return {name: value for name, value in metrics.items() if not name.startswith("speed/")}


def test_unreadable_scenes_count_as_failed(command, root, tmp_path):
    semantics = ["semantics=labels", f"semantics.labels_dir={root}/sequences/{{scene}}/labels"]

    result = run_command(*command, *QUICK_OVERRIDES, *semantics, "data.top_k=[3]", out=tmp_path)

    metrics = result["metrics"]
    assert (metrics["scenes/mapped"], metrics["scenes/failed"]) == (1, 3)
    assert set(result["protocol"]["failed scenes"]) == {"no_poses", "no_images", "no_truth"}
    assert 0.3 < metrics["occupancy/iou_with_failed"] / metrics["occupancy/iou"] < 0.45  # three have ground truth
    assert metrics["occupancy/iou"] == metrics["occupancy/iou_default"] > metrics["occupancy/iou_released"]
    ious = [metrics.get(f"occupancy/iou/{name}", 0) for name in CLASSES]
    voxel_counts = np.bincount(get_small_room().compute_observed_ground_truth(0.16).labels.ravel())[1:]
    assert metrics["occupancy/miou"] == pytest.approx(np.mean(ious))
    assert metrics["occupancy/miou_top3_by_score"] == pytest.approx(np.mean(sorted(ious)[-3:]))
    assert metrics["occupancy/miou_top3_by_frequency"] == pytest.approx(
        np.take(ious, voxel_counts.argsort()[-3:]).mean()
    )


def test_another_systems_gaussians_score_alike_in_any_frame_and_scale(command, root, tmp_path):
    run_command("map", f"input={root}/sequences/{SCENE}", *QUICK_OVERRIDES, "semantics=none", out=tmp_path / "map")
    gaussians = read_ply(tmp_path / "map/gaussians.ply")
    times, poses = read_trajectory(tmp_path / "map/trajectory.txt")
    results = []
    for scale in (1, 3):
        saved_directory = tmp_path / f"saved{scale}"
        scaled_poses = poses.copy()
        scaled_poses[:, :3, 3] = scale * poses[:, :3, 3] + scale
        scaled = gaussians.replace(means=scale * gaussians.means + scale, scales=scale * gaussians.scales)
        write_ply(saved_directory / SCENE / "gaussians.ply", scaled)
        write_trajectory(saved_directory / SCENE / "trajectory.txt", times, scaled_poses)
        overrides = ["data.alignment=sim3", "projection=paper", f"data.saved_dir={saved_directory}"]
        results.append(run_command(*command, *overrides, out=tmp_path / f"out{scale}")["metrics"])

    assert results[0]["occupancy/iou_default"] > 0.4
    assert results[1]["occupancy/iou"] == pytest.approx(results[0]["occupancy/iou"], abs=0.002)


def test_interrupted_run_maps_only_the_remaining_scenes(rooms_metrics, tmp_path, monkeypatch):
    original_finish = Mapper.finish
    finished = []

    def finish(mapper):
        finished.append(mapper)
        if len(finished) == 2:
            signal.raise_signal(signal.SIGTERM)
        original_finish(mapper)

    monkeypatch.setattr(Mapper, "finish", finish)
    assert "resumes" in get_error_message(*ROOMS_COMMAND, f"out={tmp_path}")

    assert remove_speed(run_command(*ROOMS_COMMAND, out=tmp_path)["metrics"]) == rooms_metrics
    assert len(finished) == 2 + 2


@pytest.mark.skipif(sys.platform == "win32", reason="needs gloo")
def test_two_ranks_share_the_scenes_and_give_the_same_metrics(rooms_metrics, tmp_path):
    output = wait_for_exit(start_process(*SCENE4D_COMMAND, *ROOMS_COMMAND, "trainer.devices=2", f"out={tmp_path}"))

    assert remove_speed(read_metrics(tmp_path)["metrics"]) == pytest.approx(rooms_metrics, abs=1e-3)
    assert (tmp_path / "report.html").read_text().count("<img") == 3
    assert re.findall(r"room(\d): IoU", output) == ["1", "3"]  # only rank 0 logs progress


def test_plain_trainer_tests_validates_and_predicts(tmp_path):
    module = FreeOccModule(lambda scene, device: Mapper(GivenPoses(), device=device))
    datamodule = IndoorDataModule(Rooms([1], frames=3, width=64))
    logger = CSVLogger(tmp_path)
    trainer = Trainer(accelerator="cpu", logger=logger, callbacks=[Timer()], default_root_dir=tmp_path)

    (test_metrics,) = trainer.test(module, datamodule, verbose=False)
    (validation_metrics,) = trainer.validate(module, datamodule, verbose=False)
    (prediction,) = trainer.predict(module, datamodule)

    assert test_metrics["occupancy/iou"] == validation_metrics["occupancy/iou"] > 0.5
    assert prediction.occupancy.state.shape == prediction.ground_truth.labels.shape
    assert "occupancy/iou" in (tmp_path / "lightning_logs/version_0/metrics.csv").read_text()


@pytest.mark.parametrize("recipe", ["replica", "scannet"])
def test_recipes_follow_the_released_protocol(recipe):
    config = compose_jobs("eval", [f"experiment=freeocc/{recipe}", "data.root=unused"])[0].command_config

    assert config.projection["shift"] == 0.5
    assert config.data["cut_at_missing_pose"]


@pytest.mark.parametrize(("overrides", "expected_iou"), [([], 0.356), (["projection.shift=0"], 0.408)])
def test_real_ground_truth_scores_as_measured_independently(real_data, tmp_path, overrides, expected_iou):
    data = ["experiment=freeocc/scannet", f"data.root={real_data}/indoor/nyu_occupancy", "trainer.accelerator=cpu"]

    metrics = run_command("eval", *data, "semantics=none", *QUICK_OVERRIDES, *overrides, out=tmp_path)["metrics"]

    assert metrics["occupancy/iou"] == pytest.approx(expected_iou, abs=0.01)
    assert metrics["occupancy/iou_default"] == pytest.approx(0.285, abs=0.02)
