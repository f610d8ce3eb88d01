"""The accuracy of labels against the exact ground truth of generated streets, and the time that they take.

python -m benchmarks.labelling [SCENES] [FRAMES]
"""

import argparse
import resource
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from scipy import ndimage

from scene4d.datamodules.generated.street import Streets
from scene4d.io.driving import FREE_LABEL, IGNORE_LABEL
from scene4d.labelling.pipeline import Labeller, LabellingConfig


def compare_frame(labeller, clip, frame):
    """Return the relative depth errors of a labelled frame, and its voxel counts."""
    height, width = labeller.config.size
    sample = labeller.source.load(clip, [frame], (2 * height, 2 * width), ["depth", "occupancy"])
    key = labeller.get_label_key(clip, frame)
    depth = labeller.directory.read_depth(*key)
    true_depth = sample.depth[0].numpy()
    depth_errors = (np.abs(depth - true_depth) / true_depth.clip(1e-3))[(depth > 0) & (true_depth > 0)]

    labels = labeller.directory.read_occupancy(*key)
    is_truly_occupied = sample.occupancy[0].numpy() != FREE_LABEL
    is_occupied = (labels != FREE_LABEL) & (labels != IGNORE_LABEL)
    voxel_counts = {
        "occupied": is_occupied.sum(),
        "spurious": (is_occupied & ~ndimage.binary_dilation(is_truly_occupied, np.ones((3, 3, 3)))).sum(),
        "free": (labels == FREE_LABEL).sum(),
        "correctly_free": (~is_truly_occupied[labels == FREE_LABEL]).sum(),
    }
    return depth_errors, voxel_counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenes", type=int, nargs="?", default=4)
    parser.add_argument("frames", type=int, nargs="?", default=20)
    options = parser.parse_args()
    source = Streets("val", val_scenes=options.scenes, frames=options.frames)
    for clip_info in source.clips:
        clip_info.is_keyframe[:] = np.arange(options.frames) % 5 == 2  # 2 Hz, as in nuScenes
    frame_errors = []
    counts = Counter()
    cpu_seconds = 0.0
    with tempfile.TemporaryDirectory() as directory:
        labeller = Labeller(source, Path(directory), LabellingConfig(grid=source.spec.grid))
        for clip in range(options.scenes):
            start = time.process_time()
            labeller.label_clip(clip)
            cpu_seconds += time.process_time() - start
            for frame in labeller.select_frames(clip):
                depth_errors, voxel_counts = compare_frame(labeller, clip, frame)
                frame_errors.append(depth_errors)
                counts.update(voxel_counts)
    errors = np.concatenate(frame_errors)
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"depth: median error {np.median(errors):.2%}; {(errors > 0.1).mean():.2%} of pixels are off by over 10%")
    print(f"spurious: {counts['spurious']} of {counts['occupied']} occupied voxels are over a voxel from a true one")
    print(f"free: {counts['correctly_free'] / counts['free']:.2%} of the free voxels are free")
    print(f"{cpu_seconds / len(frame_errors):.2f} s of CPU per frame, including the street's own ray casting")
    print(f"peak memory: {peak_megabytes:.0f} MB")


if __name__ == "__main__":
    main()
