"""Tracking with a simulated person: python -m benchmarks.moving_objects RECORDING [--starts 0 60] [--mode mono]

A textured object crosses the view during 30 frames from each start, at several sizes and speeds. It is drawn into
colour and depth. The output is the ATE in centimetres, with the number of tracked frames if some are lost.
The alignment is rigid with `--mode rgbd`, and Sim(3) with `--mode mono`.
"""

import argparse
from dataclasses import dataclass, replace

import cv2
import numpy as np

from scene4d.datamodules.indoor.recordings import open_recording
from scene4d.freeocc.evaluation import compute_tracking_metrics
from scene4d.freeocc.slam.system import KeyframeSlam
from scene4d.utils.errors import UserError

FRAME_COUNT = 30
TEXTURE_SHAPES = {"blocks": (24, 12), "fine": (60, 30), "none": (1, 1)}


@dataclass(frozen=True)
class Crossing:
    """Positions and the width are fractions of the image width."""

    frames: range
    first_left: float
    last_left: float
    width: float
    depth: float  # metres
    texture: str
    is_round: bool  # an ellipsoid with depth noise; else a full-height board
    sway: float = 0.0  # amplitude of a travelling wave that shifts the rows, so that the object is not rigid


CROSSINGS = {
    "none": Crossing(range(0), 0, 0, 0, 0, "none", is_round=False),
    "fast": Crossing(range(10, 18), 0, 0.67, 0.33, 0.9, "blocks", is_round=False),
    "slow": Crossing(range(6, 26), -0.3, 0.5, 0.33, 0.9, "fine", is_round=True),
    "narrow": Crossing(range(8, 22), 0.8, 0, 0.15, 0.7, "fine", is_round=False),
    "wide": Crossing(range(10, 18), 0, 0.5, 0.5, 0.8, "blocks", is_round=False),
    "close": Crossing(range(10, 18), -0.3, 0.6, 0.7, 0.6, "fine", is_round=True),
    "textureless": Crossing(range(8, 20), -0.2, 0.9, 0.4, 1.0, "none", is_round=True),
    "ahead": Crossing(range(8, 23), 0.3, 0.36, 0.33, 0.9, "fine", is_round=True),
    "deforming": Crossing(range(8, 22), 0.7, 0, 0.33, 0.9, "fine", is_round=True, sway=0.04),
    "from frame 0": Crossing(range(14), 0.2, 0.9, 0.3, 0.9, "fine", is_round=True),
}


def draw_object(frame, crossing, left_fraction):
    rng = np.random.default_rng(1)
    height, width = frame.depth.shape
    object_width = round(crossing.width * width)
    texture = rng.integers(256, size=(*TEXTURE_SHAPES[crossing.texture], 3), dtype=np.uint8)
    interpolation = cv2.INTER_NEAREST if crossing.texture == "blocks" else cv2.INTER_LINEAR
    texture = cv2.resize(texture, (object_width, height), interpolation=interpolation)
    rows, columns = np.indices((height, width))
    sway = crossing.sway * np.sin(12 * rows / height + frame.index)
    columns = columns - np.rint((left_fraction + sway) * width).astype(int)
    mask = (columns >= 0) & (columns < object_width)
    depth = np.full((height, width), crossing.depth)
    if crossing.is_round:
        squared_radius = (2 * columns / object_width - 1) ** 2 + ((rows / height - 0.65) / 0.55) ** 2
        mask &= squared_radius < 1
        depth += rng.normal(0, 0.002, depth.shape) - 0.15 * np.sqrt((1 - squared_radius).clip(0))
    mask &= (depth < frame.depth) | (frame.depth == 0)
    image = np.where(mask[..., None], texture[rows, columns.clip(0, object_width - 1)], frame.image)
    return replace(frame, image=image, depth=np.where(mask, depth, frame.depth).astype(np.float32))


def evaluate_crossing(frames, crossing, mode):
    left_fractions = np.linspace(crossing.first_left, crossing.last_left, len(crossing.frames))
    frames = list(frames)
    for index, left_fraction in zip(crossing.frames, left_fractions, strict=True):
        if frames[index].depth is not None:
            frames[index] = draw_object(frames[index], crossing, left_fraction)
    slam = KeyframeSlam(mode)
    for frame in frames:
        slam.track(frame)
    try:
        slam.finish()
    except UserError:  # no monocular initialisation
        return "refused"
    trajectory = slam.trajectory()
    reference = {frame.index: frame.world_from_camera for frame in frames if frame.world_from_camera is not None}
    metric_name = "trajectory/ate_rigid_cm" if mode == "rgbd" else "trajectory/ate_cm"
    ate_cm = compute_tracking_metrics(trajectory, reference, len(frames))[metric_name]
    return f"{ate_cm:.1f}" + (f" ({len(trajectory)} frames)" if len(trajectory) < len(frames) else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recording")
    parser.add_argument("--starts", type=int, nargs="+", default=[0])
    parser.add_argument("--step", type=int, default=1)
    parser.add_argument("--mode", choices=["rgbd", "mono"], default="rgbd")
    arguments = parser.parse_args()
    recording = open_recording(arguments.recording)
    print(f"| First frame | {' | '.join(CROSSINGS)} |")
    for start in arguments.starts:
        selected = recording[start : start + FRAME_COUNT * arguments.step : arguments.step]
        frames = [replace(frame, index=index) for index, frame in enumerate(selected)]
        results = [evaluate_crossing(frames, crossing, arguments.mode) for crossing in CROSSINGS.values()]
        print(f"| {start} | {' | '.join(results)} |", flush=True)


if __name__ == "__main__":
    main()
