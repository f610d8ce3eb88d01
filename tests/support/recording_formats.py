"""Writers of each recording format, after its own documentation. None uses the readers' conversions."""

import io
import json
import struct
import zipfile
import zlib
from fractions import Fraction

import av
import cv2
import lzfse
import numpy as np
import OpenEXR
import pycolmap
import yaml
from scipy.spatial.transform import Rotation

from tests.support.recordings import BODY_FROM_OPTICAL, write_image

OPENGL_FLIP = np.diag([1.0, -1, -1, 1])
START_TIME = 1700000000.25


def get_matrix(frame):
    return frame.camera.compute_matrix().double().numpy()


def get_intrinsics(frame):
    return frame.camera.intrinsics.tolist()


def to_vector(pose):
    """Return x y z qx qy qz qw."""
    return [*pose[:3, 3].tolist(), *Rotation.from_matrix(pose[:3, :3]).as_quat().tolist()]


def to_millimetres(frame, factor=1):
    return np.rint(1000 * factor * frame.depth).astype(np.uint16)


def encode_colour(frame, suffix):
    return cv2.imencode(suffix, frame.image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 98] * (suffix == ".jpg"))[
        1
    ].tobytes()


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def write_rows(path, rows, header="", separator=" "):
    write_file(path, header + "".join(separator.join(map(str, row)) + "\n" for row in rows))


def write_images(frames, directory, colour_name, depth_name=None, names=None, depth_factor=1):
    for name, frame in zip(names or range(len(frames)), frames, strict=True):
        colour_path = directory / colour_name.format(name)
        write_file(colour_path, encode_colour(frame, colour_path.suffix))
        if depth_name:
            write_image(directory / depth_name.format(name), to_millimetres(frame, depth_factor))


def write_3dmatch(directory, frames):
    write_images(frames, directory / "seq-01", "frame-{:06d}.color.png", "frame-{:06d}.depth.png")
    write_rows(directory / "camera-intrinsics.txt", get_matrix(frames[0]))
    for frame in frames:
        write_rows(directory / f"seq-01/frame-{frame.index:06d}.pose.txt", frame.world_from_camera, separator="\t")
    return directory


def write_bundle_fusion(directory, frames):
    write_3dmatch(directory, frames)
    (directory / "camera-intrinsics.txt").unlink()
    matrix = np.eye(4)
    matrix[:3, :3] = get_matrix(frames[0])
    rows = [[f"m_calibration{name}Intrinsic =", *matrix.ravel()] for name in ("Color", "Depth")]
    write_rows(directory / "seq-01/info.txt", rows, "m_versionNumber = 4\n")
    return directory / "seq-01"


def make_open3d_intrinsic(frame):
    matrix = get_matrix(frame).T.ravel().tolist()
    return {"width": frame.camera.width, "height": frame.camera.height, "intrinsic_matrix": matrix}


def write_open3d(directory, frames):
    write_images(frames, directory, "image/{:05d}.png", "depth/{:05d}.png")
    write_file(directory / "intrinsic.json", json.dumps(make_open3d_intrinsic(frames[0])))
    rows = [row for frame in frames for row in ([frame.index, frame.index, frame.index + 1], *frame.world_from_camera)]
    write_rows(directory / "trajectory.log", rows)
    return directory


def write_open3d_camera_trajectory(directory, frames):
    write_images(frames, directory, "color/{:05d}.png", "depth/{:05d}.png")
    extrinsics = [np.linalg.inv(frame.world_from_camera).T.ravel().tolist() for frame in frames]
    parameters = [{"extrinsic": extrinsic, "intrinsic": make_open3d_intrinsic(frames[0])} for extrinsic in extrinsics]
    write_file(directory / "camera_trajectory.json", json.dumps({"parameters": parameters}))
    return directory


def write_icl_nuim(directory, frames):
    write_images(frames, directory, "rgb/{}.png", "depth/{}.png", depth_factor=5)
    write_rows(directory / "K.txt", get_matrix(frames[0]) * [1, -1, 1])
    mirror = np.diag([1, -1, 1, 1])
    rows = [[frame.index, *to_vector(mirror @ frame.world_from_camera @ mirror)] for frame in frames]
    write_rows(directory / "livingRoom0.gt.freiburg", rows)
    return directory


def write_matrix_table(directory, frames):
    write_images(frames, directory, "images/{:05d}.png", "depth/{:05d}.png")
    write_rows(directory / "K.txt", get_matrix(frames[0]))
    write_rows(directory / "poses.txt", [frame.world_from_camera.ravel() for frame in frames])
    return directory


def write_sens(directory, frames):
    matrix = np.eye(4)
    matrix[:3, :3] = get_matrix(frames[0])
    size = (frames[0].camera.width, frames[0].camera.height)
    content = struct.pack("<IQ", 4, 6) + b"Sensor" + np.array([matrix, np.eye(4)] * 2, "<f4").tobytes()
    content = bytearray(content) + struct.pack("<2i4IfQ", 2, 1, *size, *size, 2000, len(frames))
    for frame in frames:
        colour = encode_colour(frame, ".jpg")
        depth = zlib.compress(to_millimetres(frame, 2).astype("<u2").tobytes())
        times = [10**6 + 10**5 * frame.index] * 2
        content += frame.world_from_camera.astype("<f4").tobytes()
        content += struct.pack("<4Q", *times, len(colour), len(depth)) + colour + depth
    write_file(directory / "scene0000_00.sens", bytes(content) + struct.pack("<Q", 0))  # no IMU frames
    return directory / "scene0000_00.sens"


def write_stray_scanner(directory, frames):
    """As in the app, the first frame of the video has the time -1/60 s."""
    with av.open(directory / "rgb.mp4", "w") as container:
        stream = container.add_stream("libx264", 60, {"qp": "1", "preset": "ultrafast"})
        stream.codec_context.height, stream.codec_context.width = frames[0].image.shape[:2]
        stream.codec_context.pix_fmt = "yuv444p"
        for frame in frames:
            video_frame = av.VideoFrame.from_ndarray(frame.image, format="rgb24")
            video_frame.pts = frame.index - 1
            video_frame.time_base = Fraction(1, 60)
            container.mux(stream.encode(video_frame))
        container.mux(stream.encode())
    for frame in frames:
        write_image(directory / f"depth/{frame.index:06d}.png", to_millimetres(frame))
        write_image(directory / f"confidence/{frame.index:06d}.png", np.full(frame.depth.shape, 2, np.uint8))
    write_rows(directory / "camera_matrix.csv", get_matrix(frames[0]), separator=", ")
    header = "timestamp, frame, x, y, z, qx, qy, qz, qw, fx, fy, cx, cy, distortion_center_x, distortion_center_y\n"
    rows = [
        [
            5 + frame.index / 10,
            f"{frame.index:06d}",
            *to_vector(frame.world_from_camera),
            *get_intrinsics(frame),
            "",
            "",
        ]
        for frame in frames
    ]
    write_rows(directory / "odometry.csv", rows, header, ", ")
    return directory


def make_record3d_metadata(frames):
    vectors = [to_vector(frame.world_from_camera @ OPENGL_FLIP) for frame in frames]
    metadata = {"w": frames[0].camera.width, "h": frames[0].camera.height, "fps": 10}
    metadata["K"] = get_matrix(frames[0]).T.ravel().tolist()
    metadata["poses"] = [vector[3:] + vector[:3] for vector in vectors]
    metadata["frameTimestamps"] = [frame.index / 10 for frame in frames]
    metadata["perFrameIntrinsicCoeffs"] = [get_intrinsics(frame) for frame in frames]
    return json.dumps(metadata)


def write_unpacked_r3d(directory, frames):
    write_file(directory / "metadata", make_record3d_metadata(frames))
    write_images(frames, directory, "rgbd/{}.jpg")
    for frame in frames:
        write_file(directory / f"rgbd/{frame.index}.depth", lzfse.compress(frame.depth.astype("<f4").tobytes()))
        write_file(directory / f"rgbd/{frame.index}.conf", lzfse.compress(bytes([2]) * frame.depth.size))
    return directory


def write_r3d(directory, frames):
    paths = sorted(path for path in write_unpacked_r3d(directory, frames).rglob("*") if path.is_file())
    with zipfile.ZipFile(directory / "scan.r3d", "w") as archive:
        for path in paths:
            archive.writestr(zipfile.ZipInfo(path.relative_to(directory).as_posix()), path.read_bytes())
            path.unlink()
    return directory / "scan.r3d"


def write_record3d_exr(directory, frames):
    write_file(directory / "metadata.json", make_record3d_metadata(frames))
    write_images(frames, directory, "rgb/{}.jpg")
    for frame in frames:
        content = io.BytesIO()
        OpenEXR.File({"type": OpenEXR.scanlineimage}, {"R": frame.depth.astype(np.float32)}).write(content)
        write_file(directory / f"depth/{frame.index}.exr", content.getvalue())
    return directory


def write_arkit_scenes(directory, frames):
    root = directory / "40753679_frames"
    times = [6790.148 + frame.index / 10 for frame in frames]
    names = [f"40753679_{time:.3f}" for time in times]
    write_images(frames, root, "lowres_wide/{}.png", "lowres_depth/{}.png", names)
    rows = []
    for time, frame in zip(times, frames, strict=True):
        calibration = [frame.camera.width, frame.camera.height, *get_intrinsics(frame)]
        write_rows(root / f"lowres_wide_intrinsics/40753679_{time - 0.001:.3f}.pincam", [calibration])
        inverse = np.linalg.inv(frame.world_from_camera)
        rows.append([time, *Rotation.from_matrix(inverse[:3, :3]).as_rotvec(), *inverse[:3, 3]])
    write_rows(root / "lowres_wide.traj", rows)
    return directory


def write_nerfstudio(directory, frames):
    write_images(frames, directory, "images/frame_{}.png", "depths/frame_{}.png")
    fx, fy, cx, cy = get_intrinsics(frames[0])
    content = {"fl_x": fx, "fl_y": fy, "cx": cx + 0.5, "cy": cy + 0.5, "camera_model": "OPENCV"}
    content |= {"w": frames[0].camera.width, "h": frames[0].camera.height}
    content["frames"] = [
        {
            "file_path": f"./images/frame_{frame.index}.png",
            "depth_file_path": f"depths/frame_{frame.index}.png",
            "transform_matrix": (frame.world_from_camera @ OPENGL_FLIP).tolist(),
        }
        for frame in reversed(frames)
    ]
    write_file(directory / "transforms.json", json.dumps(content))
    return directory


def write_colmap(directory, frames, is_binary=True, model="PINHOLE", parameters=None):
    """Write the model with COLMAP's own code."""
    write_images(frames, directory, "images/view {}.png")
    reconstruction = pycolmap.Reconstruction()
    parameters = parameters or np.add(get_intrinsics(frames[0]), [0, 0, 0.5, 0.5])
    size = {"width": frames[0].camera.width, "height": frames[0].camera.height}
    reconstruction.add_camera_with_trivial_rig(pycolmap.Camera(camera_id=7, model=model, params=parameters, **size))
    for frame in frames:
        keypoints = np.ones((frame.index % 3, 2))
        image = pycolmap.Image(f"view {frame.index}.png", keypoints, camera_id=7, image_id=len(frames) - frame.index)
        reconstruction.add_image_with_trivial_frame(image, pycolmap.Rigid3d(np.linalg.inv(frame.world_from_camera)[:3]))
    (directory / "sparse/0").mkdir(parents=True)
    (reconstruction.write_binary if is_binary else reconstruction.write_text)(directory / "sparse/0")
    return directory


def write_colmap_text(directory, frames):
    return write_colmap(directory, frames, is_binary=False)


def write_opencv_yaml(path, content):
    write_file(path, "%YAML:1.0\n---\n" + yaml.safe_dump(content, default_flow_style=None))


def write_rtabmap(directory, frames, prefix="map_", is_stamped=True):
    """Write `rtabmap-export --images --poses`, with a landmark after the poses of the base."""
    stamps = [f"{START_TIME + frame.index / 10:.6f}" for frame in frames]
    names = stamps if is_stamped else [str(3 * frame.index + 1) for frame in frames]
    write_images(frames, directory, prefix + "rgb/{}.jpg", prefix + "depth/{}.png", names)
    base_from_camera = BODY_FROM_OPTICAL.copy()
    base_from_camera[:3, 3] = (0.2, 0, 0.5)
    rows = []
    for stamp, name, frame in zip(stamps, names, frames, strict=True):
        content = {"image_width": frame.camera.width, "image_height": frame.camera.height}
        content["camera_matrix"] = {"rows": 3, "cols": 3, "data": get_matrix(frame).ravel().tolist()}
        content["local_transform"] = {"rows": 3, "cols": 4, "data": base_from_camera[:3].ravel().tolist()}
        write_opencv_yaml(directory / f"{prefix}calib/{name}.yaml", content)
        rows.append([stamp, *to_vector(frame.world_from_camera @ np.linalg.inv(base_from_camera)), 3 * frame.index + 1])
    rows.append([stamps[0], *to_vector(np.eye(4)), -5])
    write_rows(directory / f"{prefix}poses.txt", rows, "#timestamp x y z qx qy qz qw id\n")
    return directory


def write_rtabmap_by_id(directory, frames):
    return write_rtabmap(directory, frames, prefix="", is_stamped=False)


def write_euroc(directory, frames, right_frames=None, left_from_right=None, distortion=("radial-tangential", [0] * 4)):
    root = directory / "mav0"
    body_from_left = BODY_FROM_OPTICAL.copy()
    body_from_left[:3, 3] = (0.1, 0.05, 0)
    ticks = [1403715273 * 10**9 + frame.index * 10**8 for frame in frames]

    def write_sensor(name, body_from_sensor, **entries):
        matrix = {"cols": 4, "rows": 4, "data": body_from_sensor.ravel().tolist()}
        write_opencv_yaml(root / name / "sensor.yaml", {"T_BS": matrix, **entries})

    for name, camera_frames, left_from_camera in (("cam0", frames, np.eye(4)), ("cam1", right_frames, left_from_right)):
        if camera_frames:
            write_images(camera_frames, root / name, "data/{}.png", names=ticks)
            rows = [(tick, f"{tick}.png") for tick in ticks]
            write_rows(root / name / "data.csv", rows, "#timestamp [ns],filename\n", ",")
            entries = {"resolution": [frames[0].camera.width, frames[0].camera.height], "camera_model": "pinhole"}
            entries |= {"distortion_model": distortion[0], "distortion_coefficients": distortion[1]}
            write_sensor(
                name, body_from_left @ left_from_camera, intrinsics=get_intrinsics(camera_frames[0]), **entries
            )
    write_sensor("imu0", np.eye(4))
    rows = [[ticks[0] + step * 25 * 10**6, step, 0.0, 0.0, 0.0, 0.0, 9.81] for step in range(4 * len(frames))]
    write_rows(root / "imu0/data.csv", rows, "#timestamp [ns],w_x,w_y,w_z,a_x,a_y,a_z\n", ",")
    write_sensor("state_groundtruth_estimate0", np.eye(4))
    vectors = np.array([to_vector(frame.world_from_camera @ np.linalg.inv(body_from_left)) for frame in frames])
    rows = [[tick, *vector[[0, 1, 2, 6, 3, 4, 5]], *[0.0] * 9] for tick, vector in zip(ticks, vectors, strict=True)]
    write_rows(root / "state_groundtruth_estimate0/data.csv", rows, "#timestamp, p_RS_R_x [m], ...\n", ",")
    return directory


def write_kitti_odometry(directory, frames, right_frames=None, baseline=0.2):
    """The left colour camera is 6 cm to the left of camera 0, whose poses are stored."""
    sequence = directory / "sequences/04"
    write_images(frames, sequence, "image_2/{:06d}.png")
    write_images(right_frames or [], sequence, "image_3/{:06d}.png")
    offsets = {"P2:": 0.06, "P3:": 0.06 - baseline}
    projections = {key: get_matrix(frames[0]) @ np.c_[np.eye(3), [x, 0, 0]] for key, x in offsets.items()}
    write_rows(sequence / "calib.txt", [[key, *projection.ravel()] for key, projection in projections.items()])
    write_rows(sequence / "times.txt", [[f"{frame.index / 10:e}"] for frame in frames])
    left_from_reference = np.eye(4)
    left_from_reference[0, 3] = 0.06
    rows = [(frame.world_from_camera @ left_from_reference)[:3].ravel() for frame in frames]
    write_rows(directory / "poses/04.txt", rows)
    return sequence


DEPTH_WRITERS = (
    write_3dmatch,
    write_bundle_fusion,
    write_open3d,
    write_open3d_camera_trajectory,
    write_icl_nuim,
    write_matrix_table,
    write_sens,
    write_stray_scanner,
    write_r3d,
    write_unpacked_r3d,
    write_record3d_exr,
    write_arkit_scenes,
    write_nerfstudio,
    write_rtabmap,
    write_rtabmap_by_id,
)
WRITERS = (*DEPTH_WRITERS, write_colmap, write_colmap_text, write_euroc, write_kitti_odometry)
