"""`scene4d train`, and `scene4d eval` on driving data."""

import shutil

import pytest
import torch

from benchmarks.box_data import compute_devkit_metrics, make_devkit_evaluation
from scene4d.datamodules.generated.street import Streets
from scene4d.f4d.checkpoints import read_checkpoint
from scene4d.f4d.losses.balance import TaskBalance
from tests.support.commands import load_last_checkpoint, read_logged_values
from tests.support.in_process import get_error_message, run_command
from tests.support.nuscenes_files import write_nuscenes
from tests.support.rig_files import CLIP_PATH, select_cameras, write_rig
from tests.support.training import MICRO_MODEL, MICRO_TRAIN, assert_equal_weights, call_before_training_step

STAGE_NAMES = ("short", "long", "gaussians", "joint")
STREET = ["data.val_scenes=1", "data.frames=9", "trainer.enable_progress_bar=false"]
FOUR_STAGES = ["train", "tasks=all", "stage=all", "trainer.max_steps=2", "model.image_size=[28,56]", *STREET]
FOUR_STAGES += [f"stage.{name}.window=2" for name in STAGE_NAMES]
TWO_STEPS = ["model.image_size=[28,56]", "stage.window=2", "trainer.max_steps=2", "trainer.enable_progress_bar=false"]


@pytest.fixture(scope="module")
def four_stage_run(tmp_path_factory):
    """Return the directory and the `metrics.json` of a run through every stage."""
    run = tmp_path_factory.mktemp("four_stages")
    return run, run_command(*FOUR_STAGES, out=run)


def find_changed_modules(weights_before, weights_after):
    return {
        name.split(".")[0] for name, tensor in weights_after.items() if not torch.equal(tensor, weights_before[name])
    }


def get_rig_overrides(root):
    return ["data=folder", f"data.root={root}", "data.split=val"]


def test_each_of_four_stages_changes_its_own_modules(four_stage_run):
    run, result = four_stage_run
    names = (*STAGE_NAMES[:-1], "last")
    short, long, gaussians, joint = (read_checkpoint(run / f"checkpoints/{name}.ckpt").weights for name in names)
    perception = {"aggregator", "poses", "dense", "pyramid", "detection", "occupancy"}
    assert find_changed_modules(short, long) == perception
    assert find_changed_modules(long, gaussians) == {"gaussians"}
    assert find_changed_modules(gaussians, joint) == perception | {"gaussians"}
    expected_metrics = {"depth/abs_rel", "trajectory/ate_cm", "detection/mAP", "occupancy/iou", "render/psnr"}
    assert expected_metrics <= set(result["metrics"])
    assert result["protocol"]["poses"] == result["protocol"]["tracks"] == "predicted"
    assert (run / "report.html").read_text().count("<img") == 7
    assert list(read_logged_values(run, "loss/total")) == [2, 4, 6, 8]


def test_run_resumes_in_the_stage_that_it_left(four_stage_run, tmp_path, monkeypatch):
    stage_names = []

    def fail_in_sixth_step(module, batch):
        stage_names.append(module.stage.name)
        if len(stage_names) == 6:
            raise OSError("the disk went away")

    call_before_training_step(monkeypatch, fail_in_sixth_step)
    assert "the disk went away" in get_error_message(*FOUR_STAGES, f"out={tmp_path}")
    run_command(*FOUR_STAGES, out=tmp_path)
    assert stage_names[6:] == ["gaussians", "joint", "joint"]
    assert_equal_weights(tmp_path, four_stage_run[0])
    assert "seed" in get_error_message(*FOUR_STAGES, "seed=1", f"out={tmp_path}")
    assert "max_steps" in get_error_message(*FOUR_STAGES, "trainer.max_steps=3", f"out={tmp_path}")
    assert (tmp_path / "done").exists()


def test_eval_rebuilds_the_model_and_gives_the_same_metrics(four_stage_run, tmp_path):
    run, trained = four_stage_run
    assert load_last_checkpoint(run)["global_step"] == 2
    checkpoint = f"checkpoint={run}/checkpoints/last.ckpt"

    evaluated = run_command("eval", checkpoint, *STREET, "validation.baseline=true", out=tmp_path)

    metrics = evaluated["metrics"]
    assert {name: metrics[name] for name in trained["metrics"]} == pytest.approx(trained["metrics"], abs=1e-4)
    assert metrics["baseline_occupancy/iou"] > 0.3 and metrics["baseline_rig/rotation_deg"] < 12
    assert evaluated["protocol"] == trained["protocol"]
    assert evaluated["protocol"]["future_frames"] and not {"trained_on", "subset"} & evaluated["protocol"].keys()


def test_protocol_records_training_frames_a_subset_and_causal_windows(four_stage_run, tmp_path):
    options = "data.split=train", "data.train_scenes=2", "trainer.limit_val_batches=1", "validation.window=1"
    protocol = run_command("eval", f"checkpoint={four_stage_run[0]}", *STREET, *options, out=tmp_path)["protocol"]
    assert protocol["trained_on"].startswith("1 of the 1 scored clips")
    keyframe_count = sum(clip.is_keyframe.sum() for clip in Streets("train", train_scenes=2, frames=9).clips)
    assert protocol["subset"] == f"1 of {keyframe_count} keyframes"
    assert protocol["future_frames"] is False


def test_camera_order_does_not_change_the_metrics_of_a_pretrained_directory(tmp_path):
    root = write_rig(tmp_path / "rig")
    options = *MICRO_MODEL, *TWO_STEPS, "save_pretrained=true"
    trained = run_command("train", *get_rig_overrides(root), *options, out=tmp_path / "run")
    reordered_root = shutil.copytree(root, tmp_path / "reordered")
    select_cameras(reordered_root, ["cam2", "cam0", "cam1"])
    checkpoint = f"checkpoint={tmp_path / 'run/pretrained'}"

    evaluated = run_command("eval", *get_rig_overrides(reordered_root), checkpoint, out=tmp_path / "eval")

    assert evaluated["metrics"] == pytest.approx(trained["metrics"], rel=1e-6)
    assert "trained_on" in evaluated["protocol"]


def test_fine_tuning_on_other_cameras_classes_and_tasks_reports_what_it_loaded(four_stage_run, tmp_path, capsys):
    data = get_rig_overrides(write_rig(tmp_path / "rig"))
    options = "tasks=det", "trainer.max_steps=0", f"checkpoint={four_stage_run[0]}", "class_map={car:null}"

    run_command("train", *data, *TWO_STEPS, *options, out=tmp_path / "run")

    assert "Classes that start untrained (see class_map): car" in capsys.readouterr().err
    pretrained = read_checkpoint(four_stage_run[0]).weights
    initial = read_checkpoint(tmp_path / "run").weights
    assert torch.equal(pretrained["detection.regress.0.2.weight"], initial["detection.regress.0.2.weight"])
    assert torch.equal(pretrained["detection.classify.2.weight"][2], initial["detection.classify.2.weight"][1])
    assert find_changed_modules(pretrained, initial) == {"detection"}
    assert not any(name.startswith("dense") for name in initial)


def test_task_without_any_label_is_refused_before_the_first_step(tmp_path):
    root = write_rig(tmp_path / "rig")
    (root / CLIP_PATH / "boxes.csv").unlink()
    message = get_error_message(
        "train", "tasks=geo_det", *get_rig_overrides(root), *TWO_STEPS, f"out={tmp_path / 'run'}"
    )
    assert "det" in message and "no label" in message
    assert not (tmp_path / "run/checkpoints").exists()


def test_non_finite_loss_reaches_no_weight(tmp_path, monkeypatch):
    forward = TaskBalance.forward
    monkeypatch.setattr(TaskBalance, "forward", lambda *arguments: forward(*arguments) * torch.nan)
    for step_count in (0, 2):
        run_command(*MICRO_TRAIN, f"trainer.max_steps={step_count}", out=tmp_path / str(step_count))
    assert_equal_weights(tmp_path / "2", tmp_path / "0")
    assert read_logged_values(tmp_path / "2", "train/skipped_steps") == {1: 1, 2: 2}
    assert "no finite gradient" in get_error_message(*MICRO_TRAIN, "trainer.max_steps=30", f"out={tmp_path / '30'}")
    assert not (tmp_path / "30/checkpoints").exists()


def test_devkit_accepts_the_submission_and_computes_the_same_metrics(tmp_path):
    root = tmp_path / "nuscenes"
    write_nuscenes(root, ["scene-0103", "scene-0916"])
    data = "data=nuscenes", f"data.root={root}", "data.split=mini_val"
    run_command("train", "tasks=det", *data, *TWO_STEPS, out=tmp_path / "train")

    actual = run_command("eval", f"checkpoint={tmp_path / 'train'}", *data, out=tmp_path / "eval")["metrics"]

    devkit_evaluation = make_devkit_evaluation(root, tmp_path / "eval/detections.json", tmp_path / "devkit")
    expected = compute_devkit_metrics(devkit_evaluation)
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_real_nuscenes_and_waymo_train_together(real_data, tmp_path):
    (tmp_path / "waymo/training").mkdir(parents=True)
    (tmp_path / "waymo/training/one.tfrecord").symlink_to(real_data / "driving/waymo/one_frame.tfrecord")
    roots = f"data.sources.nuscenes.root={real_data}/driving/nuscenes", f"data.sources.waymo.root={tmp_path}/waymo"
    options = "data.sources.nuscenes.split=mini_val", "loader.global_batch=4", "stage=short", "stage.window=1"
    run = tmp_path / "run"

    result = run_command("train", "experiment=f4d/pretrain", "model=tiny", *roots, *TWO_STEPS, *options, out=run)

    assert result["protocol"]["samples"] == 11 and 0 < result["metrics"]["depth/abs_rel"] < 5
    assert "trained_on" in result["protocol"]
    assert {"car", "vehicle"} <= set(read_checkpoint(run).spec.box_classes)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["train", "data=nuscenes", "data.root=/no/such directory"], "/no/such directory"),
        (["train", "data.split=test"], "Unknown street split"),
        (["train", "stage.window=99", "data.train_scenes=1"], "longest clip has 27"),
        (["train", "stage=gaussians", "data.train_scenes=1"], "needs tasks=all"),
        (["train", "poses=true_ones"], "poses must be 'predicted' or 'reference'"),
        (["train", "model=small", "model.encoder_file=/no/such.safetensors"], "model.pretrained=false"),
        (["eval"], "needs checkpoint="),
        (["eval", f"checkpoint={__file__}"], "not a file of plain weights"),
        (["eval", f"checkpoint={__file__}", "slam=given"], "with a driving dataset"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(arguments, cause, tmp_path):
    assert cause in get_error_message(*arguments, f"out={tmp_path}")
