import json

import pytest
import torch

from benchmarks.box_data import make_boxes
from scene4d.geometry.boxes import Boxes
from scene4d.io.driving import LabelSpec
from scene4d.io.submission import read_submission, write_submission
from scene4d.utils.errors import UserError

SPEC = LabelSpec(box_classes=("car", "bus"), attributes=("moving", "parked"))
BOXES = make_boxes([[1e6 + 0.001, 2], [3, 4]], [1, -2], label=[1, 0], track=[0, 1], yaw=[3, -1])
BOXES.attribute[0] = 1


@pytest.mark.parametrize(("kind", "unstored_field"), [("detection", "track"), ("tracking", "attribute")])
def test_submission_survives_round_trip(tmp_path, kind, unstored_field):
    path = tmp_path / "submission.json"
    write_submission(path, kind, {"empty": Boxes.empty(), 'é"': BOXES}.items(), SPEC)

    submission = read_submission(path, SPEC)

    assert submission.kind == kind
    assert len(submission.boxes["empty"].label) == 0
    expected = BOXES.replace(**{unstored_field: torch.tensor([-1, -1])})
    torch.testing.assert_close(vars(submission.boxes['é"']), vars(expected), rtol=0, atol=1e-12)
    assert json.loads(path.read_text())["results"]['é"'][0]["size"] == [1.9, 4.5, 1.6]  # width, length, height


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"translation": [1, 2]}, r"translation must be 3 finite numbers, got \[1, 2\]"),
        ({"translation": [1, 2, float("nan")]}, "translation must be 3 finite numbers"),
        ({"size": [0, 1, 1]}, r"size must be positive, got \[0.0, 1.0, 1.0\]"),
        ({"rotation": [0, 0, 0, 0]}, "rotation"),
        ({"tracking_score": "high"}, "tracking_score must be a finite number, got 'high'"),
        ({"tracking_name": "Car"}, "Unknown class 'Car'. Did you mean car"),
        ({"tracking_id": "1"}, "same tracking_id, '1'"),
        ({"tracking_id": ""}, "tracking_id must be a name or a number"),
        ({"sample_token": "other"}, "another sample_token, 'other'"),
        ({"velocity": None}, "lacks 'velocity'"),
    ],
)
def test_invalid_box_is_named_with_its_sample(tmp_path, change, message):
    path = tmp_path / "submission.json"
    write_submission(path, "tracking", [("abc", BOXES)], SPEC)
    content = json.loads(path.read_text())
    records = content["results"]["abc"]
    records[0] = {key: value for key, value in (records[0] | change).items() if value is not None}
    path.write_text(json.dumps(content))

    with pytest.raises(UserError, match=f"sample abc: .*{message}"):
        read_submission(path, SPEC)


@pytest.mark.parametrize("text", ["[]", "{}", '{"results": {"a": 1}}', '{"results": {"a": [1]}}', '{"results'])
def test_other_json_is_refused(tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(UserError, match=r"other\.json"):
        read_submission(tmp_path / "other.json", SPEC)
