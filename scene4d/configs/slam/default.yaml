# Keyframe SLAM with bundle adjustment, loop closure and relocalisation. It needs no weights and no poses.
_target_: scene4d.freeocc.slam.system.KeyframeSlam
parallax: 0.05 # keyframe selection: baseline between keyframes, as a fraction of the median depth
turn_degrees: 10.0 # keyframe selection: rotation between keyframes
window: 6 # keyframes in the local bundle adjustment
loop_closure: true # detect loops and optimise the pose graph
final_iterations: 3 # Gauss-Newton steps of the global bundle adjustment at the end, which also refines the calibration
handover_spacing: 0.02 # mode=rgbd: metres between the frames that are published to the mapper as keyframes
handover_degrees: 1.0 # mode=rgbd: rotation between those frames
lag: 8 # frames by which the tracking thread may lag behind the reader; it does not affect the result
camera_height: null # mode=mono: the camera's median height above the floor in metres, which makes the map metric
known_distance: null # mode=mono: [frame,frame,metres], the distance between two camera positions, to the same effect
