# Show a map or a predicted clip in 3D, in the browser.
#
#   scene4d view run=DIR                    a directory from `scene4d map` or `scene4d predict`
#   scene4d view run=DIR text="red chair"
#
# Prints an address that only this machine can open, and serves it until Ctrl-C. Needs the `view` extra.
# To watch a map being built: scene4d map input=... view=true
run: ??? # a run directory, one clip's directory, or a map.safetensors
port: null # null takes 8080, or the next free port
budget: 1000000 # the maximum of Gaussians, points or triangles sent at once; a quarter as many voxels
text: null # for a map: the initial search text
voxel_size: 0.08 # of the search, in metres, as in `scene4d query`
min_score: null # of the search, as in `scene4d query` (null is 0.5); for a clip, of the tracks shown (null is 0.3)
robot_radius: 0.22 # for the goal poses of the search, in metres
device: auto # of the text encoder
