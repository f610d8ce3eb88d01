import tarfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from waymo_open_dataset.protos import metrics_pb2, submission_pb2

from scene4d.datamodules.driving.waymo.source import Waymo
from scene4d.io import waymo_submission
from scene4d.tracking.benchmark import score_predictions
from scene4d.utils.errors import UserError
from tests.support import waymo_files
from tests.support.in_process import get_error_message, run_command

FRAMES = [waymo_files.make_frame(index, has_synced_boxes=True) for index in range(3)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("waymo")
    waymo_files.write_v1(root / "v1", FRAMES)
    waymo_files.write_v2(root / "v2", FRAMES)
    return root


def make_objects(frames):
    """Return the pedestrian and the sign of each frame as predictions, in Waymo's own message."""
    objects = metrics_pb2.Objects()
    for frame in frames:
        for label in frame.laser_labels[:2]:
            fields = {"box": label.camera_synced_box, "type": label.type}
            objects.objects.add(object=fields, context_name="123_000", frame_timestamp_micros=frame.timestamp_micros)
    return objects


def get_score_arguments(root, objects, path):
    path.write_bytes(objects.SerializeToString())
    return "score", "data=waymo", f"data.root={root}", "data.split=v1", f"results={path}"


@pytest.mark.parametrize("split", ["v1", "v2"])
def test_predictions_are_scored_against_synced_boxes_and_written_as_waymo_reads_them(root, tmp_path, split):
    source = Waymo(root, split)
    lidar_boxes = {(0, frame): source.boxes(0, frame) for frame in range(3)}
    offset = torch.tensor([0, 0, waymo_files.SYNCED_BOX_OFFSET_M])
    synced_boxes = {key: boxes.replace(centre=boxes.centre + offset) for key, boxes in lidar_boxes.items()}

    metrics, protocol = score_predictions(synced_boxes, source, tmp_path)

    assert [metrics[f"detection/LET_{name}/pedestrian"] for name in ("AP", "APL", "APH")] == pytest.approx(
        [1] * 3, 1e-5
    )
    assert score_predictions(lidar_boxes, source)[0]["detection/LET_AP"] == 0
    assert protocol["let_truth"].startswith("camera-synced")
    written = metrics_pb2.Objects.FromString((tmp_path / "detections.bin").read_bytes()).objects
    for actual, expected in zip(written, make_objects(FRAMES).objects[::2], strict=True):
        for field, value in expected.object.box.ListFields():  # the vehicle is tilted, and the heading survives that
            assert getattr(actual.object.box, field.name) == pytest.approx(value, abs=1e-5)
        actual.object.box.CopyFrom(expected.object.box)
        expected.score = 1
        assert actual == expected


def test_real_frame_without_synced_boxes_is_scored_and_marked(real_data):
    source = Waymo(real_data / "driving", "waymo")

    metrics, protocol = score_predictions({(0, 0): source.boxes(0, 0)}, source)

    assert metrics["detection/LET_APL/vehicle"] == pytest.approx(1, abs=1e-5)
    assert "not comparable" in protocol["let_truth"]


def test_score_reads_objects_and_writes_the_leaderboards_archive(root, tmp_path, monkeypatch):
    monkeypatch.setattr(waymo_submission, "_FRAMES_PER_SHARD", 2)
    arguments = get_score_arguments(root, make_objects(FRAMES[1:]), tmp_path / "objects.bin")
    fields = "account_name=a@example.org", "method_name=test", "past_frames=3", "future_frames=0", "authors=[A,B]"

    result = run_command(*arguments, *(f"waymo_submission.{field}" for field in fields), out=tmp_path / "all")
    subset_result = run_command(*arguments, "subset=true", out=tmp_path / "subset")

    assert result["metrics"]["detection/LET_AP/pedestrian"] == pytest.approx(2 / 3)  # the first frame is missed
    assert subset_result["metrics"]["detection/LET_AP/pedestrian"] == pytest.approx(1)
    with tarfile.open(tmp_path / "all/waymo_submission.tar.gz") as archive:
        shards = [submission_pb2.Submission.FromString(archive.extractfile(member).read()) for member in archive]
    assert [len(shard.inference_results.objects) for shard in shards] == [1, 1]
    shards[0].ClearField("inference_results")
    assert shards[0] == submission_pb2.Submission(
        task="CAMERA_ONLY_DETECTION_3D",
        sensor_type="CAMERA_ALL",
        object_types=["TYPE_VEHICLE", "TYPE_PEDESTRIAN", "TYPE_CYCLIST"],
        account_name="a@example.org",
        unique_method_name="test",
        authors=["A", "B"],
        number_past_frames_exclude_current=3,
        number_future_frames_exclude_current=0,
    )
    assert "method_name" in get_error_message(*arguments, f"waymo_submission.{fields[0]}", f"out={tmp_path}/x")


def test_objects_of_other_frames_and_invalid_scores_are_refused(root, tmp_path):
    objects = make_objects(FRAMES)
    objects.objects[0].frame_timestamp_micros = 17
    arguments = get_score_arguments(root, objects, tmp_path / "objects.bin")
    assert "123_000 at 17" in get_error_message(*arguments, f"out={tmp_path}/first")
    objects.objects[0].score = 87
    arguments = get_score_arguments(root, objects, tmp_path / "objects.bin")
    assert "the score 87" in get_error_message(*arguments, f"out={tmp_path}/second")


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(position=st.floats(0, 0.999), value=st.none() | st.integers(0, 255))
def test_damaged_objects_file_is_read_or_named(root, position, value):
    content = bytearray(make_objects(FRAMES).SerializeToString())
    index = int(position * len(content))
    content[index:] = b"" if value is None else bytes([value]) + content[index + 1 :]
    (root / "damaged.bin").write_bytes(content)
    try:
        frames = waymo_submission.read_waymo_objects(root / "damaged.bin")
    except UserError as error:
        assert "damaged.bin" in str(error)
    else:
        assert all(boxes.centre.isfinite().all() and (boxes.size > 0).all() for boxes in frames.values())
