"""A run directory belongs to one config and one set of inputs, and `done` means complete and current."""

import os
import shutil
import signal

import pytest
import yaml

from scene4d.cli import main
from scene4d.experiments.config.composition import compose_jobs
from scene4d.experiments.launch import job, run_directory
from scene4d.experiments.specs.base import get_config_class
from scene4d.io.files import read_json, write_metrics
from scene4d.io.provenance import lock_directory, read_provenance
from scene4d.utils.errors import UserError
from scene4d.utils.signals import RunStopped
from tests.support.fake_commands import run_sweep, snapshot_directory
from tests.support.in_process import get_error_message, run_command

TOKEN = "hf_0123456789abcdef"


@pytest.fixture
def checkpoint(tmp_path):
    path = tmp_path / "model.ckpt"
    path.write_bytes(b"first weights")
    return path


@pytest.fixture
def dataset(tmp_path):
    (tmp_path / "dataset/val").mkdir(parents=True)
    (tmp_path / "dataset/rig.yaml").write_text("fx: 500")
    (tmp_path / "dataset/val/0.jpg").write_bytes(b"image")
    return tmp_path / "dataset"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


def stop_after_writing(config, directory):
    write_metrics(directory, {}, {})
    raise RunStopped("The time limit elapsed.")


def fail_before_writing(config, directory):
    raise UserError("No data.")


def make_unfinished_run(fake_command, *arguments, out):
    compute_metrics = fake_command.compute_metrics
    fake_command.compute_metrics = stop_after_writing
    assert "Stopped before the end. The time limit elapsed." in get_error_message(*arguments, f"out={out}")
    fake_command.compute_metrics = compute_metrics
    assert not (out / "done").exists()


def test_finished_run_is_not_repeated_even_after_it_and_its_inputs_were_copied(fake_command, checkpoint, out, capsys):
    run_command("eval", f"checkpoint={checkpoint}", out=out)
    checkpoint.write_bytes(checkpoint.read_bytes())
    copy = shutil.copytree(out, out.with_name("copy"))
    before = snapshot_directory(copy)

    run_command("eval", f"checkpoint={checkpoint}", out=copy)

    assert fake_command.directories == [out]
    assert "finished" in capsys.readouterr().out
    assert snapshot_directory(copy) == before


@pytest.mark.parametrize("overrides", [[], ["seed=1"], ["loader.workers=3"]])
def test_second_command_into_busy_directory_changes_nothing(fake_command, out, overrides):
    def start_second_command(config, directory):
        before = snapshot_directory(out)
        assert "Another process is running" in get_error_message("train", *overrides, f"out={out}")
        assert snapshot_directory(out) == before
        return {}

    fake_command.compute_metrics = start_second_command
    run_command("train", out=out)
    assert fake_command.directories == [out]
    assert run_directory.is_finished(out)


def test_job_refuses_config_that_was_replaced_after_its_launch(fake_command, out):
    fake_command.compute_metrics = fail_before_writing
    get_error_message("train", f"out={out}")
    first_digest = job.get_job_arguments(out)[-1]
    get_error_message("train", "seed=1", f"out={out}")
    with pytest.raises(UserError, match="Another command has replaced"):
        job.run_job(out, first_digest)


def test_replaced_checkpoint_is_refused_by_run_and_by_sweep(fake_command, checkpoint, out, tmp_path):
    sweep = ("eval", f"checkpoint={checkpoint}", "rig=reference,predicted")
    run_command("eval", f"checkpoint={checkpoint}", out=out)
    assert run_sweep(*sweep, out=tmp_path / "sweep") == 0
    checkpoint.write_bytes(b"other weights")
    before = snapshot_directory(tmp_path)

    assert "the content of checkpoint has changed" in get_error_message(
        "eval", f"checkpoint={checkpoint}", f"out={out}"
    )
    assert "the content of checkpoint has changed" in run_sweep(*sweep, out=tmp_path / "sweep")
    assert snapshot_directory(tmp_path) == before


def test_checkpoint_in_run_directory_is_fingerprinted_without_its_logs(fake_command, out, tmp_path):
    (tmp_path / "training/checkpoints").mkdir(parents=True)
    (tmp_path / "training/checkpoints/last.ckpt").write_bytes(b"step 1")
    arguments = ("eval", f"checkpoint={tmp_path / 'training'}")
    run_command(*arguments, out=out)
    (tmp_path / "training/job.log").write_text("more output")
    run_command(*arguments, out=out)
    (tmp_path / "training/config.yaml").touch()
    (tmp_path / "training/checkpoints/last.ckpt").unlink()
    run_command(*arguments, out=out)  # deleting a checkpoint does not invalidate its scores
    (tmp_path / "training/checkpoints/last.ckpt").write_bytes(b"step 2")
    assert "checkpoint has changed" in get_error_message(*arguments, f"out={out}")


@pytest.mark.parametrize(
    ("name", "content"), [("rig.yaml", b"fx: 501"), ("val/0.jpg", b"IMAGE"), ("val/1.jpg", b"image")]
)
@pytest.mark.parametrize(("command", "key"), [("map", "input"), ("eval", "data.root")])
def test_changed_data_is_refused_unless_accepted(fake_command, dataset, checkpoint, out, command, key, name, content):
    arguments = [command, f"{key}={dataset}", *(["data=folder", f"checkpoint={checkpoint}"] * (command == "eval"))]
    run_command(*arguments, out=out)
    (dataset / name).write_bytes(content)

    assert f"the content of {key} has changed" in get_error_message(*arguments, f"out={out}")
    run_command(*arguments, "--accept-changed-inputs", out=out)
    assert read_provenance(out).accepted_changes == (key,)


@pytest.mark.parametrize("subdirectory", ["", "runs/first"])
def test_output_within_input_directory_is_not_an_input(fake_command, dataset, subdirectory):
    make_unfinished_run(fake_command, "map", f"input={dataset}", out=dataset / subdirectory)
    run_command("map", f"input={dataset}", out=dataset / "runs/other")
    for _ in range(2):
        run_command("map", f"input={dataset}", out=dataset / subdirectory)
    assert len(fake_command.directories) == 3


def test_training_resumes_across_repaired_image_but_not_once_finished(fake_command, dataset, out, capsys):
    arguments = ("train", "data=folder", f"data.root={dataset}")
    make_unfinished_run(fake_command, *arguments, out=out)
    (dataset / "val/0.jpg").write_bytes(b"repaired image")

    run_command(*arguments, out=out)

    assert capsys.readouterr().err.count("warning: data.root has changed") == 1
    assert read_provenance(out).accepted_changes == ("data.root",)
    (dataset / "val/0.jpg").write_bytes(b"another image")
    assert "data.root has changed" in get_error_message(*arguments, f"out={out}")


def test_records_of_input_run_directory_are_not_part_of_its_fingerprint(fake_command, dataset, out):
    for name in ("config.yaml", "done"):
        (dataset / name).touch()
    run_command("train", f"data.labels_dir={dataset}", out=out)
    (dataset / "provenance.json").write_text("{}")  # as when the run of an earlier release is opened again
    run_command("train", f"data.labels_dir={dataset}", out=out)
    assert fake_command.directories == [out]


def test_requeued_job_checks_its_inputs_again(fake_command, checkpoint, out):
    make_unfinished_run(fake_command, "eval", f"checkpoint={checkpoint}", out=out)
    checkpoint.write_bytes(b"other weights")
    with pytest.raises(UserError, match="checkpoint has changed"):
        job.run_job(out)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("table sweep=x", "table.tex"),
        ("predict checkpoint=x", "points.ply"),
        ("predict checkpoint=x", "depth/0.png"),
        ("train", "done"),
        ("train", "done/list.txt"),
        ("train", "config.yaml"),
        ("train", "provenance.json"),
        ("train", "sweep.json"),
        ("train", ".lock"),
    ],
)
def test_users_file_in_out_is_refused_and_kept(fake_command, out, command, name):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("{}")
    before = snapshot_directory(out)

    assert name.partition("/")[0] in get_error_message(*command.split(), f"out={out}")
    assert snapshot_directory(out) == before


@pytest.mark.parametrize("name", ["report.html", "done"])
def test_users_file_added_to_unfinished_run_is_refused(fake_command, out, name):
    make_unfinished_run(fake_command, "train", out=out)
    (out / name).write_text("mine")
    assert f"already holds {name}, which this run did not write" in get_error_message("train", f"out={out}")
    assert not run_directory.is_finished(out)


def test_users_table_in_sweep_directory_is_refused(fake_command, out):
    out.mkdir()
    (out / "table.tex").write_text("mine")
    assert "already holds table.tex" in run_sweep("train", "experiment=tables/tasks", "scale=tiny", "row=geo", out=out)
    assert [path.name for path in out.iterdir()] == ["table.tex"]


def test_failed_run_without_results_leaves_directory_to_corrected_command(fake_command, out):
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    fake_command.compute_metrics = fail_before_writing
    get_error_message("train", f"out={out}")
    fake_command.compute_metrics = lambda config, directory: {"run/seed": config["seed"]}

    assert run_command("train", "seed=1", out=out)["metrics"] == {"run/seed": 1}
    assert "seed was 1, now 2" in get_error_message("train", "seed=2", f"out={out}")
    assert (out / "notes.txt").read_text() == "mine"


def test_run_whose_result_was_deleted_is_repeated(fake_command, out):
    run_command("train", out=out)
    (out / "metrics.json").unlink()
    assert run_command("train", out=out)["metrics"] == {"depth/abs_rel": 0.5}


def test_extension_reopens_finished_run(fake_command, out):
    fake_command.compute_metrics = lambda config, directory: {"run/steps": config["trainer"]["max_steps"]}
    run_command("train", "trainer.max_steps=2", out=out)
    assert run_command("train", "trainer.max_steps=4", out=out)["metrics"] == {"run/steps": 4}
    assert run_directory.is_finished(out)


@pytest.mark.parametrize(
    ("signal_number", "expected"), [("SIGTERM", "Stopped"), ("SIGHUP", "Stopped"), ("SIGINT", "130")]
)
def test_signal_leaves_run_unfinished_and_unlocked(fake_command, out, signal_number, expected):
    fake_command.compute_metrics = lambda config, directory: signal.raise_signal(signal.Signals[signal_number])
    with pytest.raises(SystemExit, match=expected):
        main(["train", f"out={out}"])
    with lock_directory(out):
        assert not run_directory.is_finished(out)


def test_secret_reaches_command_but_no_file_and_may_be_rotated(fake_command, out, monkeypatch, capsys):
    arguments = ("train", "+data.token='Bearer ${oc.env:HF_TOKEN}'")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    make_unfinished_run(fake_command, *arguments, out=out)
    stored_files = list(snapshot_directory(out).values())
    monkeypatch.setenv("HF_TOKEN", f"{TOKEN}_rotated")
    fake_command.compute_metrics = lambda config, directory: {"run/length": len(config["data"]["token"])}
    fake_command.get_protocol = lambda config: {"header": config["data"]["token"]}

    result = run_command(*arguments, out=out)
    main([*arguments, "--cfg", "job", "--resolve"])

    assert result["metrics"]["run/length"] == len(f"Bearer {TOKEN}_rotated")
    assert not any(TOKEN.encode() in content for content in [*stored_files, *snapshot_directory(out).values()])
    assert TOKEN not in "".join(capsys.readouterr())
    assert job.load_command_config(out).to_public_dict()["data"]["token"] == "Bearer ${oc.env:HF_TOKEN}"


def test_other_environment_value_is_not_stored_but_is_part_of_config(fake_command, out, monkeypatch):
    arguments = ("train", "data.lens=${oc.env:LENS}")
    monkeypatch.setenv("LENS", "ftheta")
    run_command(*arguments, out=out)
    assert not any(b"ftheta" in content for content in snapshot_directory(out).values())
    monkeypatch.setenv("LENS", "pinhole")
    assert "another config (_environment_.LENS was" in get_error_message(*arguments, f"out={out}")


def write_released_run(directory, config, is_finished):
    """Write a run as release 0.1.0 did: no provenance record, and only the keys of that release."""
    directory.mkdir()
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    write_metrics(directory, {"depth/abs_rel": 0.25}, {})
    if is_finished:
        (directory / "done").touch()


def test_released_run_resumes_with_moved_target_absent_key_and_ignored_key(fake_command, checkpoint, out):
    arguments = ["predict", f"checkpoint={checkpoint}"]
    config = compose_jobs("predict", arguments[1:])[0].config | {"optimizer": "ignored"}
    config["tracker"]["_target_"] = "scene4d.f4d.tracking.tracker.Tracker"
    del config["stride"]
    write_released_run(out, config, is_finished=False)

    assert "stride was None, now 2" in get_error_message(*arguments, "stride=2", f"out={out}")
    run_command(*arguments, out=out)
    assert fake_command.directories == [out]


def test_released_run_gets_fingerprints_unless_its_checkpoint_is_newer(fake_command, checkpoint, out):
    arguments = ["eval", f"checkpoint={checkpoint}"]
    write_released_run(out, compose_jobs("eval", arguments[1:])[0].config, is_finished=True)
    os.utime(out / "done", (0, 0))
    assert "checkpoint has changed" in get_error_message(*arguments, f"out={out}")

    os.utime(checkpoint, (0, 0))
    assert run_command(*arguments, out=out)["metrics"] == {"depth/abs_rel": 0.25}
    checkpoint.write_bytes(b"other weights")
    assert "checkpoint has changed" in get_error_message(*arguments, f"out={out}")


def test_sweep_without_out_finds_its_directory_after_digest_changed(fake_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_sweep("train", "seed=0,1") == 0
    (root,) = tmp_path.glob("outputs/train/*")
    root.rename(root.with_name("sweep_of_earlier_release"))

    assert run_sweep("train", "seed=0,1", "loader.workers=1") == 0
    assert len(fake_command.directories) == 2
    assert run_sweep("train", "seed=0,1", "tasks=det") == 0
    assert len(list(tmp_path.glob("outputs/train/*"))) == 2


def test_other_rank_writes_no_config(fake_command, out, monkeypatch):
    fake_command.compute_metrics = fail_before_writing
    get_error_message("train", f"out={out}")
    before = snapshot_directory(out)
    monkeypatch.setenv("RANK", "1")
    with lock_directory(out):  # as rank 0 does
        assert "No data" in get_error_message("train", f"out={out}")
    assert snapshot_directory(out) == before


def test_provenance_names_settings_inputs_and_outputs(fake_command, checkpoint, out):
    run_command("eval", f"checkpoint={checkpoint}", "data.frames=5", out=out)
    record = read_json(out / "provenance.json")
    assert record["settings"]["data.frames"] == 5
    assert list(record["inputs"]) == ["checkpoint"]
    assert record["outputs"] == ["metrics.json"]
    assert get_config_class(record["settings"]["verb"]) is type(job.load_command_config(out))
