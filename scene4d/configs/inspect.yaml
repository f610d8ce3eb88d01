# Show what a recording or dataset holds, check it, and draw its depth, LiDAR and boxes on its images.
#
#   scene4d inspect input=PATH                    a recording, or the root of a dataset whose format is recognised
#   scene4d inspect data=nuscenes data.root=DIR   a driving dataset, with the data keys of `scene4d train`
#
# Writes report.html, inspection.json and overlays/. The exit status is 1 if a check fails.
defaults:
  - _self_
  - data: null

input: null # a recording or a dataset; or set data=
out: null # the run's directory; null picks outputs/inspect/<time>
samples: 6 # the frames to draw overlays on
frames: # the part of the recording to use, as in a Python slice
  start: null # the index of the first frame
  stop: null # the index after the last frame
  stride: null # 3 takes every third frame
intrinsics: null # [fx,fy,cx,cy] in pixels, if the recording does not state them
depth_scale: null # stored depth units per metre, if the recording's own is wrong
depth_intrinsics: null # [fx,fy,cx,cy] of the depth images, if they are not registered to the colour images
depth_offset: null # frames; each colour image takes the depth of the frame this much later
odometry_file: null # a TUM trajectory that may drift, such as wheel odometry, as a prior for tracking
poses: # how the poses of odometry_file, or else the recording's, are stored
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
