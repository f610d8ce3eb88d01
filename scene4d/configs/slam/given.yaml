# Use the poses that come with the recording, or those of a trajectory file.
_target_: scene4d.freeocc.slam.given.GivenPoses
trajectory_file: null # TUM format; null uses the recording's own poses
spacing: 0.02 # metres between keyframes; with mode=mono the default means 0.1
turn_degrees: 1.0 # rotation between keyframes; with mode=mono the default means 10
