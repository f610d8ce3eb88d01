# Find any text in a saved map.
#
#   scene4d query map=DIR text="red chair"
#   scene4d query map=DIR text="something to drink from on the table" robot_radius=0.3
#   scene4d query map=DIR text="yellow cup" voxel_size=0.005 format=json
#
# Lists each instance with its position, extent, score and a reachable goal pose, or says that there is none.
# report.html shows them, and occupancy.npz holds the voxels around the first.
map: ??? # a map.safetensors, or the directory that holds it
text: ??? # what to find
voxel_size: 0.08 # metres; below the map's spacing, down to 0.005, matches are projected again from the keyframes
min_score: 0.5 # the probability, against the best other known word, from which an instance matches
robot_radius: 0.22 # metres; a round robot of this radius can reach each goal pose
start: null # [x,y] of the robot in the Nav2 map's frame; null is the camera's last position
format: text # of the printed result: text or json
device: auto # for the text encoder: auto, cpu, cuda or cuda:N
out: null # the run directory; null picks outputs/query/<time>
