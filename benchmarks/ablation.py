"""The paper's component ablation on real frames: python -m benchmarks.ablation RECORDING [FRAMES]

Every eighth frame is held out, and the rest are mapped with their own poses. Colour and depth are rendered into the
held-out frames; occupancy is compared with the voxels that hold depth points of at least three frames.
"""

import sys
import time

import cv2
import numpy as np
import torch

from benchmarks.projection import count_points
from scene4d.datamodules.indoor.recordings import open_recording
from scene4d.freeocc import Mapper
from scene4d.freeocc.mapping.gaussian_optimiser import AnchoredUpdate
from scene4d.freeocc.projection.projector import grid_around, project
from scene4d.freeocc.projection.rules import Paper, Widened
from scene4d.freeocc.slam.given import GivenPoses
from scene4d.io.occupancy import OCCUPIED
from scene4d.kernels import render_gaussians

VARIANTS = {  # the elongation and the update
    "free centres, round": (1.0, AnchoredUpdate(anchored=False)),
    "anchored, round": (1.0, AnchoredUpdate()),
    "anchored, ray-aligned (default)": (3.0, AnchoredUpdate()),
    "no update, ray-aligned": (3.0, AnchoredUpdate(steps=0)),
}


def compute_render_errors(gaussians, frame):
    """Return the mean squared colour error and the mean absolute depth error, over the pixels that have depth."""
    camera = frame.camera.resize(frame.camera.width // 2, frame.camera.height // 2)
    camera_from_world = torch.from_numpy(np.linalg.inv(frame.world_from_camera))[None]
    fields = (gaussians.means, gaussians.rotations, gaussians.scales, gaussians.opacities, gaussians.colours)
    rendering = render_gaussians(*fields, camera, camera_from_world)
    image = cv2.resize(frame.image, (camera.width, camera.height), interpolation=cv2.INTER_AREA) / 255
    depth = cv2.resize(frame.depth, (camera.width, camera.height), interpolation=cv2.INTER_NEAREST_EXACT)
    rendered_depth = (rendering.depth / rendering.alpha.clamp(min=1e-3))[0].numpy()
    colour_error = ((rendering.colour[0].numpy() - image)[depth > 0] ** 2).mean()
    return colour_error, np.abs(rendered_depth - depth)[depth > 0].mean()


def main(path, frame_count=120):
    recording = open_recording(path)[: int(frame_count)]
    frames = [frame for frame in recording if frame.depth is not None and frame.world_from_camera is not None]
    held_out_frames = frames[4::8]
    mapped_frames = [frame for index, frame in enumerate(frames) if index % 8 != 4]
    grid = None
    for name, (elongation, update) in VARIANTS.items():
        start = time.process_time()
        with Mapper(GivenPoses(), elongation=elongation, update=update) as mapper:
            for frame in mapped_frames:
                mapper.add(frame)
            mapper.finish()
        cpu_seconds = time.process_time() - start
        if grid is None:
            grid = grid_around(mapper.map.extent(), 0.08)
            ground_truth = count_points(recording, grid)[1] >= 3
        gaussians = mapper.map.get_world_gaussians()
        colour_error, depth_error = np.mean([compute_render_errors(gaussians, frame) for frame in held_out_frames], 0)
        psnr = -10 * np.log10(colour_error)
        line = f"{name}: PSNR {psnr:.2f} dB, depth {100 * depth_error:.1f} cm, {cpu_seconds:.1f} CPU seconds"
        for rule in (Widened(), Paper()):
            occupied = project(mapper.map, grid, rule=rule).state.ravel() == OCCUPIED
            line += f", IoU by {rule.name} {(occupied & ground_truth).sum() / (occupied | ground_truth).sum():.3f}"
        print(line, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
