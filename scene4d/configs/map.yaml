# Build an open-vocabulary occupancy map from a recording (FreeOcc).
#
#   scene4d map input=room                      a generated room; needs no data or weights
#   scene4d map input=DIR                       RGB-D, with our SLAM and SigLIP 2 embeddings
#   scene4d map input=DIR    slam=given semantics=none voxel_size=0.04
#   scene4d map input=DIR    mode=mono          colour alone
#
# Writes map.safetensors, occupancy.npz, trajectory.txt, gaussians.ply, nav2.pgm, nav2.yaml, metrics.json and
# report.html. It saves as it goes, and the same command with the same out= resumes. `--cfg job`
# shows the mapper's settings.
defaults:
  - _self_
  - slam: default
  - semantics: auto
  - projection: default
  - mapper: default

input: ??? # a directory, video, bag or scan, whose format is recognised; realsense for the live camera; or room
out: null # the run's directory; null picks outputs/map/<time>
map: null # a saved map to continue; it is left as it is
view: null # true shows the map in a browser as it grows, and stays until Ctrl-C; a number picks the port
save_interval: null # seconds between snapshots to resume from; null is 10, or longer if saving is slow
voxel_size: 0.08 # of occupancy.npz, in metres
frame: trajectory # of every output: trajectory (the given poses' or the first camera's), or floor: z up, 0 on the floor
classes: null # the labels in occupancy.npz, such as [chair,table,floor]; null picks what the scene shows
# from a built-in list, and all takes that whole list
vlm: null # or pick from what this vision-language model sees, such as Qwen/Qwen3-VL-2B-Instruct; by name or directory
frames: # the part of the recording to use, as in a Python slice
  start: null # the index of the first frame
  stop: null # the index after the last frame
  stride: null # 3 takes every third frame
intrinsics: null # [fx,fy,cx,cy] in pixels, if the recording does not state them
depth_scale: null # stored depth units per metre, if the recording's own is wrong
depth_intrinsics: null # [fx,fy,cx,cy] of the depth images, if they are not registered to the colour images
depth_offset: null # frames; each colour image takes the depth of the frame this much later
odometry_file: null # a TUM trajectory that may drift, such as wheel odometry, as a prior for tracking
skip_checks: false # true maps the input as it is read, without testing depth and poses against the frames
poses: # how the poses of slam.trajectory_file or odometry_file, or else the recording's, are stored
  axes: null # opencv (null), opengl, ros, ned, pytorch3d or unity
  direction: null # world_from_camera (null) or camera_from_world
  units: null # m (null), dm, cm, mm, ft, in, or metres per unit
  quaternion_order: null # xyzw or wxyz; null follows the file's header, or else is xyzw
  mount: null # [x,y,z] or [x,y,z,qx,qy,qz,qw]: the camera on the body whose poses are stored, in metres and poses.axes
  time_offset: null # added to each pose's time; seconds, or frames if the recording has no clock
topics: # for a ROS bag; null picks the likeliest image topics, and takes no poses
  colour: null # the topic of colour images
  depth: null # the topic of depth images
  right: null # the topic of a stereo pair's right images, which replace the depth
  imu: null # a topic of Imu messages, as a prior for tracking
  world_frame: null # the frame of /tf to take poses in
  odometry_frame: null # a frame of /tf that may drift, such as odom, as a prior for tracking
room: # for input=room
  seed: 0 # of the furniture and the camera's path
  frames: 120 # in one lap
  width: 480 # of the images, in pixels
