# Map or localise live, as a ROS 2 node (FreeOcc). It needs the extra `ros2`, but no ROS installation.
#
#   scene4d ros2 topics.colour=/rgb/image_raw topics.depth=/depth/image_raw out=office
#   scene4d ros2 map=office mapper.read_only=true  localise in a saved map, which stays as it is
#   scene4d ros2 discovery=subnet                  also talk to other machines
#
# Publishes /map, the transform from map to odom, and /scene4d/objects; answers /scene4d/query on /scene4d/answer.
# Ctrl-C saves map.safetensors, trajectory.txt, nav2.pgm and nav2.yaml, all in the frame `map`.
defaults:
  - _self_
  - slam: default
  - semantics: default
  - projection: default
  - mapper: default

out: null # the run's directory; null picks outputs/ros2/<time>
map: null # a saved map to continue or to localise in; it is left as it is
duration: null # seconds after which the node stops; null runs until Ctrl-C
topics:
  colour: /camera/camera/color/image_raw # Image; or CompressedImage if it ends in /compressed
  depth: /camera/camera/aligned_depth_to_color/image_raw # Image; or CompressedImage if it ends in /compressedDepth
  colour_info: null # CameraInfo; null is the camera_info beside the colour topic
  depth_info: null # the same for depth, which is read only if depth is not registered
depth_scale: null # stored depth units per metre; null is 1000 for integers and 1 for floats
depth_registered: null # whether depth is registered to the colour images; null is whether their frame_id is the same
frames: # of /tf
  map: map # the frame of everything that is published: z is up, and 0 on the floor
  odom: odom # the odometry's frame; if it is an ancestor of the camera's, odometry is used
node_name: scene4d # the prefix of the node's own topics
namespace: / # of the node and of each topic that does not start with /
domain_id: ${oc.decode:${oc.env:ROS_DOMAIN_ID,0}} # of DDS
distribution: ${oc.env:ROS_DISTRO,jazzy} # of the other nodes: humble, iron, jazzy, kilted, lyrical or rolling
discovery: localhost # localhost sends nothing off this machine; subnet finds nodes on the network by multicast
publish_interval: 1.0 # the least seconds between two maps; it grows so that they take at most 30% of a core
save_interval: 60.0 # seconds between saves of the map, which a crash does not lose
robot_radius: 0.22 # metres; of goals and frontiers
resolution: null # of /map, in metres per cell; null is 0.05, or the map's spacing if that is coarser
min_height: 0.1 # metres above the floor from which a surface is an obstacle
max_height: 1.5 # metres above the floor up to which a surface is an obstacle: the robot's height
footprint_radius: 0.3 # metres around the camera's path that count as free unless an obstacle was seen there
camera_height: null # the camera's height in metres, if the floor is not in view; null measures it
