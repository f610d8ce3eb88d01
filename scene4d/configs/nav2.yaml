# Project a saved map onto its floor, for Nav2's map_server.
#
#   scene4d nav2 map=DIR
#   scene4d nav2 map=DIR max_height=0.4     for a robot that fits under tables
#
# Writes nav2.pgm, nav2.yaml and frontiers.json. `scene4d map` writes the first two too, with these defaults.
map: ??? # a map.safetensors, or the directory that holds it
resolution: null # metres per pixel; null is 0.05, or the map's spacing if that is coarser
min_height: 0.1 # metres above the floor from which a surface is an obstacle
max_height: 1.5 # metres above the floor up to which a surface is an obstacle: the robot's height
footprint_radius: 0.3 # metres around the camera's path that count as free unless an obstacle was seen there
robot_radius: 0.22 # metres; frontiers.json lists the frontiers that a robot of this radius can reach
up: null # the approximate up direction in the trajectory's frame, such as [0,0,1]; null estimates it
camera_height: null # the camera's median height in metres, if the floor was not in view; null measures it
out: null # the run directory; null picks outputs/nav2/<time>
