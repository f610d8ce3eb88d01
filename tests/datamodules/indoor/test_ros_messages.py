import itertools
from contextlib import suppress
from types import SimpleNamespace as Message

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scene4d.datamodules.indoor.formats.ros_messages import decode_image_message, parse_camera_info
from scene4d.datamodules.indoor.formats.transform_tree import TransformTree
from scene4d.datamodules.indoor.manifest import Calibration
from scene4d.io.trajectory import make_poses_from_vectors
from scene4d.utils.errors import UserError
from tests.support.damage import corrupt_bytes

SEEDS = st.integers(0, 2**32 - 1)
SIDES = st.integers(1, 7)
CHANNEL_ORDERS = {"rgb8": [0, 1, 2], "bgr8": [2, 1, 0], "rgba8": [0, 1, 2, 0], "bgra8": [2, 1, 0, 0]}
INVERSE_DEPTH = np.array([0, 200, -2], "<f4").tobytes() + cv2.imencode(".png", np.uint16([[0, 98]]))[1].tobytes()


def decode_compressed_depth(content):
    return decode_image_message(Message(format="32FC1; compressedDepth png", data=np.frombuffer(content, np.uint8)), "")


def make_transform_message(parent, child, vector):
    translation = Message(**dict(zip("xyz", vector[:3], strict=True)))
    rotation = Message(**dict(zip("xyzw", vector[3:], strict=True)))
    header = Message(frame_id=parent, stamp=Message(sec=5, nanosec=0))
    return Message(header=header, child_frame_id=child, transform=Message(translation=translation, rotation=rotation))


@given(SEEDS, SIDES, SIDES, st.integers(0, 3), st.sampled_from([*CHANNEL_ORDERS, "16UC1", "32FC1"]), st.booleans())
def test_image_is_decoded_under_any_padding_and_byte_order(seed, height, width, padding, encoding, is_big_endian):
    values = np.random.default_rng(seed).integers(0, 2**16, (height, width, 3))
    if encoding in CHANNEL_ORDERS:
        expected = values.astype(np.uint8)
        stored = expected[..., CHANNEL_ORDERS[encoding]]
    else:
        expected = values[..., 0]
        stored = expected.astype("<>"[is_big_endian] + {"16UC1": "u2", "32FC1": "f4"}[encoding])
    data = np.pad(np.frombuffer(stored.tobytes(), np.uint8).reshape(height, -1), ((0, 0), (0, padding)))
    layout = {"height": height, "width": width, "step": data.shape[1], "is_bigendian": is_big_endian}

    actual = decode_image_message(Message(encoding=encoding, data=data.ravel(), **layout), "")

    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("encoding", ["rgb8", "yuyv", "32FC1", "bayer_rggb8"])
@given(st.integers(0, 3), st.integers(0, 3), st.integers(0, 12), st.integers(-1, 1))
def test_image_of_any_claimed_size_is_decoded_or_refused(encoding, height, width, step, surplus_bytes):
    data = np.zeros(max(height * step + surplus_bytes, 0), np.uint8)
    message = Message(encoding=encoding, data=data, height=height, width=width, step=step, is_bigendian=0)
    with suppress(UserError):
        image = decode_image_message(message, "")
        assert image.shape[:2] == (height, width)
        assert image.size


@given(corrupt_bytes(INVERSE_DEPTH))
def test_compressed_inverse_depth_is_decoded_or_refused(content):
    assert decode_compressed_depth(INVERSE_DEPTH).tolist() == [[0, 2]]
    with suppress(UserError), np.errstate(all="ignore"):
        assert decode_compressed_depth(content).shape == (1, 2)


def encode_rvl(depth):
    """Encode as in Wilson's paper, after the two headers of compressed_depth_image_transport."""
    numbers = []
    previous = 0
    runs = [list(run) for _, run in itertools.groupby([0, *depth.ravel().tolist()], bool)]
    runs[0].pop()
    for zeros, values in itertools.zip_longest(runs[::2], runs[1::2], fillvalue=[]):
        numbers += [len(zeros), len(values)]
        for value in values:
            numbers.append(2 * (value - previous) if value >= previous else 2 * (previous - value) - 1)
            previous = value
    nibbles = ""
    for number in numbers:
        *low_digits, high_digit = (int(digit) for digit in reversed(f"{number:o}"))
        nibbles += "".join(f"{digit + 8:x}" for digit in low_digits) + str(high_digit)
    words = [int(nibbles[start : start + 8].ljust(8, "0"), 16) for start in range(0, len(nibbles), 8)]
    return bytes(12) + np.array([*depth.shape[::-1], *words], "<u4").tobytes()


@given(SEEDS, st.sampled_from([0, 0.5, 1]), st.data())
def test_rvl_depth_is_decoded_exactly_or_refused(seed, valid_fraction, data):
    rng = np.random.default_rng(seed)
    depth = np.uint16(rng.integers(1, 2**16, (5, 7)) * (rng.random((5, 7)) < valid_fraction))
    content = encode_rvl(depth)

    def decode(content):
        message = Message(format="16UC1; compressedDepth rvl", data=np.frombuffer(content, np.uint8))
        return decode_image_message(message, "a message")

    np.testing.assert_array_equal(decode(content), depth)
    with pytest.raises(UserError, match="truncated or damaged"):
        decode(content[:-4])
    with suppress(UserError):
        assert decode(data.draw(corrupt_bytes(content))).dtype == np.uint16


@pytest.mark.parametrize("pattern", ["rggb", "bggr", "gbrg", "grbg"])
@pytest.mark.parametrize(("bit_count", "factor"), [(8, 1), (16, 256), (16, 16)])
def test_bayer_image_is_demosaiced(pattern, bit_count, factor):
    colour = {"r": 200, "g": 120, "b": 40}
    mosaic = factor * np.tile(np.reshape([colour[name] for name in pattern], (2, 2)), (3, 4)).astype(
        f"u{bit_count // 8}"
    )
    encoding = f"bayer_{pattern}{bit_count}"
    raw = Message(encoding=encoding, height=6, width=8, step=bit_count, is_bigendian=0, data=mosaic.view("u1").ravel())
    compressed = Message(format=f"{encoding}; png compressed ", data=cv2.imencode(".png", mosaic)[1])

    for message in (raw, compressed):
        assert (decode_image_message(message, "a message") == [200, 120, 40]).all()


@given(SEEDS, st.booleans(), st.booleans(), st.sampled_from([0, 5, 8]))
def test_camera_info_is_parsed_alike_in_both_ros_versions(seed, is_ros1, is_rectified, coefficient_count):
    fx, fy, cx, cy, *distortion = np.random.default_rng(seed).uniform(1, 500, 4 + coefficient_count).tolist()
    matrix = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
    fields = {"d": np.array(distortion), "k": matrix.ravel(), "p": np.pad(2 * matrix, ((0, 0), (0, 1))).ravel()}
    fields = {key.upper() if is_ros1 else key: value for key, value in fields.items()}
    info = Message(distortion_model="plumb_bob", width=640, height=480, **fields)

    expected = (2 * fx, 2 * fy, 2 * cx, 2 * cy) if is_rectified else (fx, fy, cx, cy, *distortion)
    assert parse_camera_info(info, is_rectified) == Calibration(expected, (640, 480))


@given(SEEDS, st.integers(2, 8))
def test_any_tree_of_transforms_composes_as_matrices(seed, frame_count):
    rng = np.random.default_rng(seed)
    tree = TransformTree()
    root_from_frame = [np.eye(4)]
    for child in range(1, frame_count):
        parent = rng.integers(child)
        vector = rng.normal(size=7)
        tree.add_transform(make_transform_message(f"/{parent}", str(child), vector), is_static=child % 2)
        root_from_frame.append(root_from_frame[parent] @ make_poses_from_vectors(vector[None])[0])
    target, source = rng.integers(frame_count, size=2)

    actual = tree.look_up_transforms(str(target), str(source), [5.0])[0]

    np.testing.assert_allclose(actual, np.linalg.inv(root_from_frame[target]) @ root_from_frame[source], atol=1e-9)


@pytest.mark.parametrize("value", [0, np.nan])
def test_transform_from_before_a_tracker_started_is_ignored(value):
    tree = TransformTree()
    tree.add_transform(make_transform_message("map", "camera", [0, 0, 0, *[value] * 4]), is_static=False)
    assert tree.look_up_transforms("map", "camera", [5.0]) is None
