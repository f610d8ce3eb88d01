"""The ROS 2 node's frame rate, latency and memory, fed through DDS on loopback by another process.

python -m benchmarks.ros2 room|RECORDING [--minutes 1] [--rate 30] [--odometry] [--query TEXT] [OVERRIDE ...]

A recording is played forwards and backwards. The generated room is circled every 240 frames, on a path that never
repeats and with a Kinect's depth noise. Linux only.
"""

import argparse
import itertools
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from scene4d.datamodules.generated.room import Room
from scene4d.datamodules.indoor.formats.ros_messages import get_stamp_seconds
from scene4d.datamodules.indoor.recordings import open_recording
from scene4d.geometry.se3 import make_pose_from_twist
from scene4d.ros.dds import LATCHED, Participant, QosProfile
from scene4d.ros.messages import MessageFactory
from scene4d.ros.sensors import TRANSFORMS_TYPE

DOMAIN_ID = 101
REPORT_COUNT = 12


def generate_room_frames(width):
    room = Room(0, 240, width)
    lap_poses = dict(room.poses)
    rng = np.random.default_rng(0)
    frequencies = rng.uniform(0.002, 0.01, 6)  # radians per frame
    for count in itertools.count():
        index = count % len(room)
        room.poses[index] = lap_poses[index] @ make_pose_from_twist(0.15 * np.sin(frequencies * count))
        frame = room[index]
        frame.depth += (0.0015 * frame.depth**2 * rng.standard_normal(frame.depth.shape)).astype(np.float32)
        yield frame


class Player:
    """Publishes frames as a camera driver does, stamped with the wall clock."""

    def __init__(self, participant, has_odometry):
        self._make = participant.make_message
        self._odometry = MessageFactory(participant, "odom") if has_odometry else None
        self.colour = participant.create_publisher("/rgb/image", "sensor_msgs/msg/Image", QosProfile())
        self._depth = participant.create_publisher("/depth/image", "sensor_msgs/msg/Image", QosProfile())
        self._info = participant.create_publisher("/rgb/camera_info", "sensor_msgs/msg/CameraInfo", QosProfile())
        self._transforms = participant.create_publisher("/tf", TRANSFORMS_TYPE, QosProfile(100))

    def publish_frame(self, frame):
        seconds, nanoseconds = divmod(time.time_ns() // 1000 * 1000, 10**9)
        stamp = self._make("builtin_interfaces/msg/Time", sec=seconds, nanosec=nanoseconds)
        header = self._make("std_msgs/msg/Header", stamp=stamp, frame_id="camera")
        common = {"header": header, "height": frame.camera.height, "width": frame.camera.width}
        if self._odometry:
            message = self._odometry.make_transform(seconds + nanoseconds * 1e-9, "camera", frame.world_from_camera)
            self._transforms.publish(message)
        matrix = frame.camera.compute_matrix().double().numpy().ravel()
        self._info.publish(self._make("sensor_msgs/msg/CameraInfo", **common, k=matrix, distortion_model="plumb_bob"))
        depth = np.rint(frame.depth * 1000).astype("<u2")
        for publisher, pixels, encoding in ((self.colour, frame.image, "rgb8"), (self._depth, depth, "16UC1")):
            fields = {"encoding": encoding, "step": pixels[0].nbytes, "data": pixels.ravel().view(np.uint8)}
            publisher.publish(self._make("sensor_msgs/msg/Image", **common, **fields))


def read_usage(pid):
    """Return a process's resident memory in MiB, and its CPU seconds."""
    memory_mib = int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return memory_mib, sum(map(int, ticks)) / 100


def play_frames(frames, options, node):
    with Participant("player", domain_id=DOMAIN_ID) as participant:
        player = Player(participant, options.odometry)
        transforms = participant.create_subscription("/tf", TRANSFORMS_TYPE, QosProfile(100))
        grids = participant.create_subscription("/map", "nav_msgs/msg/OccupancyGrid", LATCHED)
        queries = participant.create_publisher("/scene4d/query", "std_msgs/msg/String", QosProfile())
        answers = participant.create_subscription("/scene4d/answer", "std_msgs/msg/String", QosProfile())
        while not player.colour.subscription_count and node.poll() is None:
            time.sleep(0.1)
        start_time = time.monotonic()
        for report in range(1, REPORT_COUNT + 1):
            ages = []
            frame_count = grid_count = 0
            while time.monotonic() - start_time < 60 * options.minutes * report / REPORT_COUNT:
                if node.poll() is not None:
                    return
                next_time = time.monotonic() + 1 / options.rate
                player.publish_frame(next(frames))
                frame_count += 1
                time.sleep(max(next_time - time.monotonic(), 0))
                grid_count += len(grids.take_messages())
                for transform in (message.transforms[0] for message in transforms.take_messages()):
                    if transform.header.frame_id == "map":
                        ages.append(time.time() - get_stamp_seconds(transform))
            for answer in answers.take_messages():
                print(f"       {answer.data[:200]}")
            if options.query and report % 4 == 0:
                queries.publish(participant.make_message("std_msgs/msg/String", data=options.query))
            memory_mib, cpu_seconds = read_usage(node.pid)
            print(
                f"{(time.monotonic() - start_time) / 60:5.1f} min: {frame_count} frames sent; {grid_count} grids and "
                f"{len(ages)} transforms received, of median age {1e3 * np.median(ages or np.nan):.0f} ms; "
                f"{memory_mib:.0f} MiB, {cpu_seconds:.0f} CPU s",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("input")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--rate", type=float, default=30, help="frames per second")
    parser.add_argument("--width", type=int, default=320, help="of the generated room's images")
    parser.add_argument("--odometry", action="store_true", help="publish the reference poses as odometry")
    parser.add_argument("--query", help="a text to ask for, a third and two thirds of the way through")
    options = parser.parse_intermixed_args()
    if options.input == "room":
        frames = generate_room_frames(options.width)
    else:
        recording = [frame for frame in open_recording(options.input) if frame.depth is not None]
        frames = itertools.cycle(recording + recording[-2:0:-1])
    with tempfile.TemporaryDirectory() as directory:
        settings = [
            "topics.colour=/rgb/image",
            "topics.depth=/depth/image",
            f"domain_id={DOMAIN_ID}",
            f"out={directory}",
        ]
        with subprocess.Popen([sys.executable, "-m", "scene4d", "ros2", *settings, *options.overrides]) as node:
            try:
                play_frames(frames, options, node)
            finally:
                node.terminate()
    sys.exit(node.returncode)


if __name__ == "__main__":
    main()
