"""Recordings in the layout of `data=folder`, and edits to them."""

import numpy as np
import yaml
from PIL import Image

from scene4d.io.trajectory import read_trajectory, write_trajectory
from tests.support import courtyard

VEHICLE_FROM_LIDAR = courtyard.make_pose(0.4, [1.0, 0, 1.9])
BOX_HEADER = "time,track,class,x,y,z,length,width,height,yaw"
CLIP_PATH = "val/drive"


def write_rig(root, cameras=3, frames=4, readout=(0, 0)):
    """Write the courtyard as the clip `val/drive`, at 10 Hz. Every second frame has the pedestrian's box."""
    lens = {"size": [64, 48], "intrinsics": [50, 50, 31.5, 23.5], "readout": list(readout)}
    calibrations = {
        f"cam{index}": lens | {"vehicle_from_camera": courtyard.make_vehicle_from_camera(index, cameras).tolist()}
        for index in range(cameras)
    }
    calibrations["cam0"]["distortion"] = [-0.1, 0.02]
    lidar = {"vehicle_from_lidar": VEHICLE_FROM_LIDAR.tolist()}
    clip_directory = root / CLIP_PATH
    (clip_directory / "lidar").mkdir(parents=True)
    rig = {"version": 1, "classes": ["car", "person"], "cameras": calibrations, "lidar": lidar}
    (root / "rig.yaml").write_text(yaml.safe_dump(rig))
    pose_times = np.arange(-10, 10 * frames) / 100
    poses = [courtyard.get_vehicle_pose(time) for time in pose_times]
    write_trajectory(clip_directory / "poses.txt", pose_times, poses)

    box_rows = [BOX_HEADER]
    for frame in range(frames):
        for index, name in enumerate(calibrations):
            image_path = clip_directory / f"images/{name}/{frame / 10 + index / 100:.2f}.jpg"
            image_path.parent.mkdir(parents=True, exist_ok=True)
            image_path.write_bytes(courtyard.encode_jpeg(20 * frame + 5 * index))
        time = frame / 10 + 0.02
        np.save(clip_directory / f"lidar/{time:.2f}.npy", courtyard.simulate_scan(VEHICLE_FROM_LIDAR, time, 720))
        if frame % 2 == 0:
            vehicle_from_box = np.linalg.inv(courtyard.get_vehicle_pose(time)) @ courtyard.get_pedestrian_pose(time)
            yaw = np.arctan2(vehicle_from_box[1, 0], vehicle_from_box[0, 0])
            numbers = [*vehicle_from_box[:3, 3], *courtyard.PEDESTRIAN_SIZE, yaw]
            box_rows.append(f"{time:.2f},a,person,{','.join(map(str, numbers))}")
    (clip_directory / "boxes.csv").write_text("\n".join(box_rows) + "\n")
    return root


def export_source(source, root, frames, vehicle_from_lidar=VEHICLE_FROM_LIDAR):
    """Write `frames` of the first clip of a `LidarSource` with one scan per frame as the clip `val/drive`."""
    clip_directory = root / CLIP_PATH
    (clip_directory / "lidar").mkdir(parents=True)
    sample = source.load(0, frames, (24, 40), ())
    calibrations = {
        name: {
            "size": [40, 24],
            "intrinsics": sample.camera.intrinsics[index].tolist(),
            "vehicle_from_camera": sample.vehicle_from_camera[index].tolist(),
        }
        for index, name in enumerate(source.camera_names)
    }
    lidar = {"vehicle_from_lidar": vehicle_from_lidar.tolist()}
    rig = {"classes": list(source.spec.box_classes), "cameras": calibrations, "lidar": lidar}
    (root / "rig.yaml").write_text(yaml.safe_dump(rig, sort_keys=False))

    scans = [source.scan(0, frame) for frame in frames]
    times = [(scan.time_us - scans[0].time_us) / 1e6 for scan in scans]
    write_trajectory(clip_directory / "poses.txt", times, [scan.global_from_vehicle.numpy() for scan in scans])
    lidar_from_vehicle = np.linalg.inv(vehicle_from_lidar)
    box_rows = [BOX_HEADER]
    for time, scan, images in zip(times, scans, sample.images, strict=True):
        for name, image in zip(source.camera_names, images, strict=True):
            (clip_directory / "images" / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image.permute(1, 2, 0).numpy()).save(clip_directory / f"images/{name}/{time:.6f}.png")
        points = scan.points.numpy() @ lidar_from_vehicle[:3, :3].T + lidar_from_vehicle[:3, 3]
        np.save(clip_directory / f"lidar/{time:.6f}.npy", points.astype(np.float32))
        boxes = scan.boxes[scan.boxes.label < len(source.spec.box_classes)]
        for index in range(len(boxes.label)):
            box = boxes[index]
            numbers = ",".join(map(str, [*box.centre.tolist(), *box.size.tolist(), float(box.yaw)]))
            box_rows.append(f"{time:.6f},{int(box.track)},{source.spec.box_classes[box.label]},{numbers}")
    (clip_directory / "boxes.csv").write_text("\n".join(box_rows) + "\n")
    return root


def update_rig(root, **values):
    """Set top-level keys of `rig.yaml`."""
    rig = yaml.safe_load((root / "rig.yaml").read_text())
    (root / "rig.yaml").write_text(yaml.safe_dump(rig | values, sort_keys=False))


def select_cameras(root, names):
    """List the cameras `names` in `rig.yaml`, in that order."""
    cameras = yaml.safe_load((root / "rig.yaml").read_text())["cameras"]
    update_rig(root, cameras={name: cameras[name] for name in names})


def convert_camera_key(root, key, convert):
    """Replace the array under `key` of every camera in `rig.yaml` by `convert(array)`."""
    cameras = yaml.safe_load((root / "rig.yaml").read_text())["cameras"]
    for camera in cameras.values():
        camera[key] = convert(np.array(camera[key])).tolist()
    update_rig(root, cameras=cameras)


def convert_lidar_extrinsics(root, convert):
    lidar = yaml.safe_load((root / "rig.yaml").read_text())["lidar"]
    update_rig(root, lidar=lidar | {"vehicle_from_lidar": convert(np.array(lidar["vehicle_from_lidar"])).tolist()})


def convert_poses(root, convert):
    """Replace the [n, 4, 4] poses by `convert(poses)`."""
    times, poses = read_trajectory(root / CLIP_PATH / "poses.txt")
    write_trajectory(root / CLIP_PATH / "poses.txt", times, convert(poses))


def convert_scans(root, convert):
    for path in (root / CLIP_PATH / "lidar").iterdir():
        np.save(path, convert(np.load(path)))


def convert_boxes(root, convert):
    """Replace each box's array of x, y, z, length, width, height and yaw by `convert(array)`."""
    path = root / CLIP_PATH / "boxes.csv"
    rows = [line.split(",") for line in path.read_text().splitlines()[1:]]
    lines = [",".join([*cells[:3], *map(str, convert(np.array(cells[3:], float)))]) for cells in rows]
    path.write_text("\n".join([BOX_HEADER, *lines]) + "\n")


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
