"""The CSV, TensorBoard and W&B loggers. The W&B client is the real one, offline."""

import json
import struct
from collections import defaultdict

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from scene4d.cli import main
from scene4d.utils.errors import UserError
from tests.support.commands import read_logged_values, read_metrics
from tests.support.training import MICRO_TRAIN, call_before_training_step

TRAIN = [*MICRO_TRAIN, "trainer.max_steps=3"]
OFFLINE_WANDB = ["logger=wandb", "logger.offline=true"]
LEVELDB_BLOCK_SIZE = 32768
LEVELDB_HEADER_SIZE = 7
LEVELDB_FINAL_FRAGMENT_TYPES = (1, 4)  # FULL and LAST


@pytest.fixture(autouse=True, scope="module")
def isolated_wandb(tmp_path_factory):
    import wandb

    with pytest.MonkeyPatch.context() as patch:
        for name in ("DATA", "CACHE", "CONFIG"):
            patch.setenv(f"WANDB_{name}_DIR", str(tmp_path_factory.mktemp("wandb")))
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        yield
        wandb.teardown()


def read_wandb_records(path):
    """Return the records of a `.wandb` file by type. It is a LevelDB log of protocol buffers."""
    data = path.read_bytes()
    offset = LEVELDB_HEADER_SIZE
    fragments = b""
    records_by_type = defaultdict(list)
    while offset + LEVELDB_HEADER_SIZE <= len(data):
        _, length, fragment_type = struct.unpack_from("<IHB", data, offset)
        offset += LEVELDB_HEADER_SIZE
        fragments += data[offset : offset + length]
        offset += length
        if (padding := -offset % LEVELDB_BLOCK_SIZE) < LEVELDB_HEADER_SIZE:
            offset += padding
        if fragment_type in LEVELDB_FINAL_FRAGMENT_TYPES:
            record = Record.FromString(fragments)
            record_type = record.WhichOneof("record_type")
            records_by_type[record_type].append(getattr(record, record_type))
            fragments = b""
    return records_by_type


def read_wandb_sessions(run):
    """Return the records of each start of the run."""
    return [read_wandb_records(path) for path in sorted(run.glob("wandb/offline-run-*/*.wandb"))]


def parse_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def get_history(session):
    return [parse_items(record.item) for record in session["history"]]


def get_curve(session, name):
    return {row["trainer/global_step"]: row[name] for row in get_history(session) if name in row}


def test_failed_and_resumed_job_is_one_wandb_run_with_true_exit_codes(tmp_path, monkeypatch):
    run = tmp_path / "my sweep" / "job"
    run.parent.mkdir()
    (run.parent / "sweep.json").touch()
    monkeypatch.setenv("PRIVATE_TAG", "secret-value")
    command = [*TRAIN, *OFFLINE_WANDB, "logger.log_model=true", "logger.entity=${oc.env:PRIVATE_TAG}"]
    command += ["tasks=all", "stage=joint", "model.semantics=true", "data.frames=4", f"out={run}"]

    def fail_in_third_step(module, batch):
        if module.global_step == 2:
            raise UserError("the disk is gone")

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="the disk is gone"):
        call_before_training_step(patch, fail_in_third_step)
        main(command)
    main([*command, "checkpoint_every=7"])

    failed, resumed = read_wandb_sessions(run)
    assert [session["exit"][0].exit_code for session in (failed, resumed)] == [1, 0]
    metadata = resumed["run"][0]
    assert metadata.run_id == failed["run"][0].run_id
    assert (metadata.run_group, metadata.display_name, metadata.entity) == ("my sweep", "job", "secret-value")
    uploaded_config = parse_items(metadata.config.update)
    assert uploaded_config["model"]["image_size"] == [28, 56] and "secret-value" not in str(uploaded_config)
    for name in ("loss/total", "train/images_per_second"):
        expected = read_logged_values(run, name) | read_logged_values(run, name, 1)
        assert get_curve(failed, name) | get_curve(resumed, name) == expected
    assert list(get_curve(resumed, "loss/total")) == [3]
    metrics = read_metrics(run)["metrics"]
    assert get_curve(resumed, "depth/abs_rel") == {3: metrics["depth/abs_rel"]}
    figure_names = " ".join(key for key in get_history(resumed)[-1] if key.startswith("pictures/"))
    assert all(word in figure_names for word in ("depth", "box", "occupancy", "render")), figure_names
    (table_path,) = run.glob("wandb/offline-run-*/files/media/table/*.json")
    assert dict(json.loads(table_path.read_text())["data"]) == metrics
    (model_artifact,) = [artifact for artifact in resumed["artifact"] if artifact.type == "model"]
    assert [entry.path for entry in model_artifact.manifest.contents] == ["last.ckpt"]


def test_wandb_logs_freeocc_evaluation(tmp_path):
    data = ["data=rooms", "data.seeds=[101]", "data.frames=6", "data.width=64", "slam=given", "semantics=labels"]
    main(["eval", *data, "mapper.update.steps=0", "mapper.spacing=0.08", *OFFLINE_WANDB, f"out={tmp_path}"])
    (session,) = read_wandb_sessions(tmp_path)
    assert get_curve(session, "occupancy/iou") == {0: read_metrics(tmp_path)["metrics"]["occupancy/iou"]}
    assert any(key.startswith("pictures/room101") for key in get_history(session)[-1])
    assert (session["run"][0].job_type, session["run"][0].run_group, session["exit"][0].exit_code) == ("eval", "", 0)


def test_tensorboard_and_csv_get_the_same_values_also_from_stock_callbacks(tmp_path):
    main([*TRAIN, "logger=tensorboard", "callbacks=learning_rate_monitor", f"out={tmp_path}"])
    events = EventAccumulator(str(tmp_path / "logs")).Reload()
    for name, steps in (("loss/total", [1, 2, 3]), ("lr-AdamW/pg1", [1, 2, 3]), ("depth/abs_rel", [3])):
        expected = read_logged_values(tmp_path, name)
        assert list(expected) == steps
        assert {event.step: event.value for event in events.Scalars(name)} == pytest.approx(expected)
