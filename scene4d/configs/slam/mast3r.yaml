# Keyframe poses and points that MASt3R-SLAM saved for this recording.
_target_: scene4d.freeocc.slam.saved.Mast3rRun
trajectory_file: ??? # logs/<sequence>.txt; <sequence>.ply must be in the same directory
subsample: 1 # dataset.subsample of its config, if it ran on a video
