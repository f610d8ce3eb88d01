# Keyframe poses and depth that DROID-SLAM saved for this recording.
_target_: scene4d.freeocc.slam.saved.DroidRun
reconstruction_path: ??? # the file or directory that its demo.py wrote for --reconstruction_path
stride: 3 # the --stride that it ran with
