import json
import shutil
import struct
import zlib

import av
import cv2
import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scene4d.datamodules.generated.room import Room
from scene4d.datamodules.indoor.formats.pairing import pair_by_time
from scene4d.datamodules.indoor.formats.registry import read_manifest
from scene4d.datamodules.indoor.manifest import ReaderOptions
from scene4d.datamodules.indoor.recordings import open_recording
from scene4d.utils.errors import UserError
from tests.support.recordings import get_walk, write_image, write_sequence_directory, write_tum_directory

CAMERA_MATRIX = "50 0 31.5 0\n0 52 23.5 0\n0 0 1 0\n0 0 0 1\n"
ALL_NUMBERS = [(number, number, number) for number in range(12)]
NAME_PATTERNS = st.sampled_from(["{}", "{:07}", "frame-{:03}", "été {}", "{}.color"])


def make_colour(number, size=(48, 64)):
    """Return a BGR image whose red channel shows `number`."""
    return np.full((*size, 3), (0, 0, 20 * number), np.uint8)


def format_pose(number, separator=" "):
    """Return the text of a pose at x = `number`."""
    return "\n".join(map(separator.join, (["1", "0", "0", str(number)], "0100", "0010", "0001"))) + "\n"


def read_numbers(path, **options):
    """Return the number that each frame shows in its colour, its depth and its pose."""
    return [
        (
            round(frame.image[..., 0].mean() / 20),
            None if frame.depth is None else round(10 * (frame.depth.max() - 1)),
            None if frame.world_from_camera is None else frame.world_from_camera[0, 3],
        )
        for frame in open_recording(path, check=False, **options)
    ]


@pytest.fixture
def directory(tmp_path):
    """Twelve frames, each of which shows its number in colour, depth and pose."""
    root = tmp_path / "salle à manger [1]"
    for name in ("pose", "intrinsic"):
        (root / name).mkdir(parents=True)
    for number in range(12):
        write_image(root / f"color/{number}.jpg", make_colour(number))
        write_image(root / f"depth/{number}.png", np.full((48, 64), 1000 + 100 * number, np.uint16))
        (root / f"pose/{number}.txt").write_text(format_pose(number))
    (root / "intrinsic/intrinsic_color.txt").write_text(CAMERA_MATRIX)
    return root


def test_sequence_directory_is_read_in_numeric_order(directory):
    recording = open_recording(directory, check=False)

    assert read_numbers(directory) == ALL_NUMBERS
    assert recording.camera.intrinsics.tolist() == [50, 52, 31.5, 23.5]
    assert [(frame.index, frame.time, frame.name) for frame in recording[10:3:-5]] == [(0, 10, "10"), (1, 5, "5")]


def test_letter_case_hidden_files_and_comments_change_nothing(directory):
    (directory / "color/3.jpg").rename(directory / "color/0003.JPG")
    (directory / "color/._4.jpg").write_bytes(b"resource fork")
    (directory / "color/Thumbs.db").write_bytes(b"")
    (directory / "pose/5.txt").write_bytes(f"# camera to world\n{format_pose(5, ', ')}".replace("\n", "\r\n").encode())
    (directory / "depth").rename(directory / "Depth")

    assert read_numbers(directory) == ALL_NUMBERS


@given(
    st.lists(st.integers(0, 10**6), min_size=1, max_size=5, unique=True),
    NAME_PATTERNS,
    NAME_PATTERNS,
    st.sampled_from([".jpg", ".JPG", ".Png"]),
)
def test_files_pair_by_number_however_they_are_named(tmp_path_factory, numbers, colour_name, pose_name, suffix):
    root = tmp_path_factory.mktemp("names")
    (root / "pose").mkdir()
    for number in numbers:
        (root / (colour_name.format(number) + suffix)).touch()
        (root / "pose" / f"{pose_name.format(number)}.txt").write_text(format_pose(number))

    records = read_manifest(root, ReaderOptions()).records

    actual = [(record.name, record.world_from_camera[0, 3]) for record in records]
    assert actual == [(colour_name.format(number), number) for number in sorted(numbers)]


@pytest.mark.parametrize("name", ["depth", "pose", "color"])
def test_files_numbered_from_one_pair_with_those_numbered_from_zero(directory, name):
    for path in sorted((directory / name).iterdir(), key=lambda path: -int(path.stem)):
        path.rename(path.with_stem(str(int(path.stem) + 1)))

    assert read_numbers(directory) == ALL_NUMBERS


def test_dropped_files_and_infinite_poses_shift_nothing(directory):
    for name in ("color/2.jpg", "depth/0.png", "depth/4.png", "pose/6.txt"):
        (directory / name).unlink()
    (directory / "pose/7.txt").write_text("-inf -inf -inf -inf\n" * 4)
    (directory / "pose/8.txt").write_text("-1.#INF -1.#INF -1.#INF -1.#INF\n" * 4)

    expected = [(n, None if n in (0, 4) else n, None if n in (6, 7, 8) else n) for n in range(12) if n != 2]
    assert read_numbers(directory) == expected


def test_tum_lists_in_any_order_give_the_same_frames(tmp_path):
    directory = write_tum_directory(tmp_path, get_walk()[:5], 1000 + np.arange(5) / 10)
    for name, order in (("rgb.txt", (3, 0, 4, 1, 2, 2)), ("depth.txt", (4, 3, 2, 1, 0))):
        lines = (directory / name).read_text().splitlines(keepends=True)
        (directory / name).write_text("".join(lines[index] for index in order))

    for actual, expected in zip(open_recording(directory), get_walk()[:5], strict=True):
        assert actual.name == str(expected.index)
        np.testing.assert_allclose(actual.depth, expected.depth, atol=1e-3)


def test_duplicate_tum_timestamps_are_refused(tmp_path):
    directory = write_tum_directory(tmp_path, get_walk()[:6], 1000 + np.arange(6) // 3)
    with pytest.raises(UserError, match=r"rgb\.txt lists 6 images with duplicate timestamps"):
        open_recording(directory)


def test_frame_whose_depth_was_dropped_does_not_take_its_neighbours():
    colour_times = np.arange(5) / 30
    depth_times = np.delete(colour_times, 2)[::-1] + 0.002
    assert pair_by_time(colour_times, depth_times, 0.04).tolist() == [3, 2, -1, 1, 0]


@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_exif_orientation_does_not_rotate_colour_away_from_its_depth(tmp_path, orientation):
    directory = write_sequence_directory(tmp_path, get_walk()[:1])
    exif = PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = orientation
    PIL.Image.fromarray(get_walk()[0].image).save(directory / "color/0.jpg", quality=95, exif=exif)

    assert np.abs(open_recording(directory)[0].image - get_walk()[0].image.astype(int)).mean() < 3


def test_exif_orientation_applies_where_the_depth_is_already_upright(tmp_path):
    directory = write_sequence_directory(tmp_path, get_walk()[:1])
    exif = PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = 6  # a viewer rotates clockwise
    PIL.Image.fromarray(np.rot90(get_walk()[0].image)).save(directory / "color/0.jpg", quality=95, exif=exif)

    assert np.abs(open_recording(directory)[0].image - get_walk()[0].image.astype(int)).mean() < 3


@pytest.mark.parametrize("height", [1, 30_000])
def test_oversized_image_is_refused_by_its_header(directory, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", 9000, height, 8, 2, 0, 0, 0)
    content = b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"
    (directory / "color/0.jpg").write_bytes(content)
    with pytest.raises(UserError, match="8192 pixels a side"):
        open_recording(directory)


def test_every_marker_of_missing_depth_becomes_zero(directory):
    write_image(directory / "depth/0.png", np.tile(np.array([0, 65535, 1500, 1500], np.uint16), (48, 16)))
    assert open_recording(directory)[0].depth[0, :3].tolist() == pytest.approx([0, 0, 1.5])

    for path in list((directory / "depth").iterdir()):
        np.save(path.with_suffix(".npy"), np.tile([np.nan, np.inf, -1, 1.5], (48, 16)))
        path.unlink()
    assert open_recording(directory)[0].depth[0, :4].tolist() == [0, 0, 0, 1.5]


def test_large_colour_is_downscaled_to_the_depth_with_its_camera(tmp_path):
    write_image(tmp_path / "color/0.png", make_colour(1, (960, 1280)))
    write_image(tmp_path / "depth/0.png", np.full((480, 640), 2000, np.uint16))
    camera = {"fx": 1000, "fy": 1000, "cx": 639.5, "cy": 479.5, "w": 1280, "h": 960}
    (tmp_path / "meta.json").write_text(json.dumps({"intrinsics": camera}))
    (tmp_path / "intrinsic_depth.txt").write_text("499 0 318.9\n0 498 242.7\n0 0 1\n")  # as close as ScanNet's are

    recording = open_recording(tmp_path)

    assert recording[0].image.shape[:2] == recording[0].depth.shape == (480, 640)
    assert recording.camera.intrinsics.tolist() == [500, 500, 319.5, 239.5]
    assert recording.depth_camera is None


def test_distortion_is_removed_from_colour_and_depth_alike(tmp_path):
    intrinsics = (300, 300, 159.5, 119.5, 0.3, -0.2, 0.01, 0, 0.1)
    point = np.array([0.8, -0.55, 2.0])
    matrix = np.array([[300, 0, 159.5], [0, 300, 119.5], [0, 0, 1]])
    u, v = cv2.projectPoints(point[None], np.zeros(3), np.zeros(3), matrix, np.array(intrinsics[4:]))[0].ravel()
    disc = np.hypot(*(np.indices((240, 320)) - [[[v]], [[u]]])) < 5
    write_image(tmp_path / "color/0.png", disc.astype(np.uint8) * 255)
    write_image(tmp_path / "depth/0.png", disc.astype(np.uint16) * 2000)

    frame = open_recording(tmp_path, intrinsics=intrinsics)[0]

    expected = (frame.camera.compute_matrix().numpy() @ point / 2)[[1, 0]]
    for mask in (frame.image[..., 0] > 127, frame.depth > 0):
        np.testing.assert_allclose(np.argwhere(mask).mean(0), expected, atol=0.4)


@pytest.mark.parametrize("layout", ["NICE-SLAM", "ReplicaOcc", "ReplicaOcc without cam_params"])
def test_replica_has_its_own_depth_scale(tmp_path, layout):
    root = tmp_path / "office0"
    is_nice_slam = layout == "NICE-SLAM"
    write_image(root / ("results/frame000001.jpg" if is_nice_slam else "color/1.jpg"), make_colour(1, (680, 1200)))
    stored_depth = np.full((680, 1200), 13107, np.uint16)
    write_image(root / ("results/depth000001.png" if is_nice_slam else "depth/1.png"), stored_depth)
    if is_nice_slam:
        (root / "traj.txt").write_text("".join(format_pose(number).replace("\n", " ") + "\n" for number in range(2)))
    else:
        (root / "intrinsic").mkdir()
        (root / "intrinsic/intrinsic_color.txt").write_text("600 0 599.5\n0 600 339.5\n0 0 1")
    if layout == "ReplicaOcc":
        root = root.rename(tmp_path / "renamed")
        (tmp_path / "cam_params.json").write_text('{"camera": {"scale": 6553.5}}')

    frame = open_recording(root)[0]

    assert frame.depth.mean() == pytest.approx(2, abs=1e-4)
    assert frame.camera.intrinsics.tolist() == [600, 600, 599.5, 339.5]
    assert not is_nice_slam or frame.world_from_camera[0, 3] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth_scale": 1}, "implausible"),
        ({"depth_scale": 1e5}, "implausible"),
        ({"depth_scale": "mm"}, "depth_scale must be a number"),
        ({"intrinsics": [0.8, 0.8, 0.5, 0.5]}, "do not fit"),
        ({"intrinsics": [500, 500, 320, 240]}, "do not fit"),
        ({"depth_intrinsics": [500, 500, 320, 240]}, "depth_intrinsics fx=500.* do not fit"),
        ({"intrinsics": 500}, "must be"),
    ],
)
def test_implausible_calibration_is_refused(directory, options, message):
    with pytest.raises(UserError, match=message):
        open_recording(directory, **options)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "manger .1. does not exist"),
        (lambda root: shutil.rmtree(root / "color"), "holds no recording"),
        (lambda root: shutil.rmtree(root / "intrinsic"), "intrinsics="),
        (lambda root: (root / "color/7.jpg").write_bytes(b""), r"7\.jpg: it is damaged"),
        (lambda root: (root / "depth/7.png").write_bytes(b"text"), r"7\.png: it is damaged"),
        (lambda root: write_image(root / "depth/7.png", make_colour(1)), "not a depth image"),
        (lambda root: write_image(root / "color/7.jpg", make_colour(1, (24, 32))), r"7\.jpg is 32x24"),
        (lambda root: write_image(root / "color/07.png", make_colour(1)), "same frame number"),
        (lambda root: (root / "pose/7.txt").write_text("1 0 0"), r"7\.txt holds 3 numbers"),
        (lambda root: (root / "meta.json").write_text('{"fx": 50}'), r"meta\.json.*must hold fy, cx and cy"),
    ],
)
def test_damage_is_named(directory, damage, message):
    damage(directory)
    with pytest.raises(UserError, match=message):
        list(open_recording(directory))


@pytest.mark.parametrize(("name", "frame_count"), [("hololens", 373), ("rgbd_dataset_freiburg1_rpy", 180)])
def test_real_depth_agrees_between_frames_under_the_read_poses(real_data, name, frame_count):
    recording = open_recording(real_data / "indoor" / name)
    assert len(recording) == len(recording.poses) == len(recording.depth_indices) == frame_count

    source = recording[2]
    target = recording[9]
    points = (source.camera.compute_rays().numpy() * source.depth[..., None])[source.depth > 0][::50]
    target_from_source = np.linalg.inv(target.world_from_camera) @ source.world_from_camera
    moved_points = points @ target_from_source[:3, :3].T + target_from_source[:3, 3]
    x, y, z = source.camera.compute_matrix().numpy() @ moved_points.T
    measured = cv2.remap(target.depth, np.float32(x / z)[None], np.float32(y / z)[None], cv2.INTER_NEAREST)[0]

    assert (measured > 0).mean() > 0.4
    assert np.median(np.abs(measured - z)[measured > 0]) < 0.02


def write_video(path, images, rotation_degrees=0):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, {"crf": "12", "g": "5", "bf": "2", "preset": "veryfast"})
        stream.height, stream.width = images[0].shape[:2]
        stream.set_display_rotation(rotation_degrees)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())


def test_video_is_upright_and_can_be_read_in_any_order(tmp_path):
    images = [np.ascontiguousarray(make_colour(number)[..., ::-1]) for number in range(12)]
    for image in images:
        image[:16, :16, 1] = 255
    path = tmp_path / "clip é.MOV"
    write_video(path, images, rotation_degrees=-90)  # a phone held upright

    recording = open_recording(path, intrinsics=[50, 50, 23.5, 31.5])

    assert [round(frame.image[..., 0].mean() / 20) for frame in recording] == list(range(12))
    assert [round(frame.image[..., 0].mean() / 20) for frame in recording[::-4]] == [11, 7, 3]
    assert recording.times == pytest.approx(np.arange(12) / 25)
    assert recording[0].image[:16, -16:, 1].mean() > 240  # rotated clockwise
    path.write_bytes(path.read_bytes()[:600])
    with pytest.raises(UserError, match="Cannot read the video"):
        open_recording(path)


def test_focal_length_of_a_video_is_estimated(tmp_path):
    room = Room(3, frames=80, width=224)
    write_video(tmp_path / "walk.mp4", [room[index].image for index in range(40)])

    recording = open_recording(tmp_path / "walk.mp4")

    assert float(recording.camera.intrinsics[0]) == pytest.approx(float(room.camera.intrinsics[0]), rel=0.06)
    assert "estimated" in recording.layout
