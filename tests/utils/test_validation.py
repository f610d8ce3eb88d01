from typing import Literal

import pytest
from pydantic import PositiveInt

from scene4d.utils.errors import UserError
from scene4d.utils.validation import Schema, validate_data, validate_scalar


class Camera(Schema):
    size: tuple[int, int] = (1, 1)
    workers: PositiveInt | None = None
    compile: bool | Literal["auto"] = "auto"
    focal_length: float = 1.0


class Rig(Schema):
    name: str
    cameras: list[Camera] = []  # noqa: RUF012


@pytest.mark.parametrize(
    ("camera", "expected"),
    [
        ({"workers": 0}, "cameras[0].workers must be greater than 0, got 0."),
        ({"workers": 1.5}, "cameras[0].workers must be an integer, got 1.5."),
        ({"focal_length": True}, "cameras[0].focal_length must be a number, got True."),
        ({"focal_length": float("nan")}, "cameras[0].focal_length must be a finite number, got nan."),
        ({"compile": "maybe"}, "cameras[0].compile must be true or false or 'auto', got 'maybe'."),
        ({"size": [1, 2, 3]}, "cameras[0].size must have at most 2 items, got [1, 2, 3]."),
        ({"worker": 1}, "Unknown key 'cameras[0].worker'. Did you mean cameras[0].workers?"),
        ("front", "cameras[0] must be a mapping of keys to values, got 'front'."),
    ],
)
def test_error_names_file_key_and_value(camera, expected):
    with pytest.raises(UserError) as error:
        validate_data(Rig, {"name": "car", "cameras": [camera]}, "rig.yaml")
    assert str(error.value) == f"rig.yaml: {expected}"


def test_misspelt_key_is_reported_before_the_missing_one():
    with pytest.raises(UserError, match=r"^Unknown key 'rig.nam'\. Did you mean rig.name\? rig.name is missing\.$"):
        validate_data(Rig, {"nam": "car"}, prefix="rig")


def test_lossless_conversions_are_accepted():
    rig = validate_data(Rig, {"name": 2024, "cameras": [{"size": [1e3, 2], "focal_length": 3}]})
    assert rig == Rig(name="2024", cameras=[Camera(size=(1000, 2), focal_length=3.0)])
    assert repr(validate_scalar(float, 3, "window")) == "3"
    with pytest.raises(UserError, match="window must be a number, got True"):
        validate_scalar(int | None, True, "window")
