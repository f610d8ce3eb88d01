"""Accuracy of the focal length that `scene4d predict input=` estimates, on the left camera of KITTI raw drives.

python -m benchmarks.dashcam KITTI_ROOT
"""

import logging
import os
import sys
import tempfile
import time

from scene4d.datamodules.driving.dashcam.source import Dashcam
from scene4d.datamodules.driving.kitti.source import Kitti


def main():
    logging.disable(logging.WARNING)
    source = Kitti(sys.argv[1], "all")
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["XDG_CACHE_HOME"] = cache_directory
        for clip, drive in enumerate(source.drives):
            start = time.process_time()
            dashcam = Dashcam(drive.get_image_path(0, 0).parent)
            duration = time.process_time() - start
            error = float(dashcam.rig(0).cameras[0].intrinsics[0] / drive.rig.cameras[0].intrinsics[0]) - 1
            print(
                f"{source.clips[clip].name}: error {error:+.1%}; {dashcam.protocol['camera']}; {duration:.1f} s of CPU"
            )


if __name__ == "__main__":
    main()
