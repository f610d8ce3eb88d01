# Export a saved map for planners: a mesh, a signed distance field and its objects.
#
#   scene4d export map=DIR
#   scene4d export map=DIR formats=[esdf] voxel_size=0.04 frame=floor
#
# Writes mesh.ply, esdf.npz and objects.json, with metrics.json and report.html.
map: ??? # a map.safetensors, or the directory that holds it
formats: null # any of [mesh,esdf,objects]; null is those that the map has the scale and the semantics for
frame: trajectory # of every file: trajectory, the map's own; or floor, with z up and 0 on the floor
voxel_size: null # of esdf.npz, in metres; null takes the grid of the occupancy.npz beside the map, or else 0.08
mesh_voxel_size: null # the mesh's resolution in metres; null is the map's spacing
classes: null # the mesh's labels, such as [chair,table,floor]; null takes those of occupancy.npz
up: null # for frame=floor: the approximate up direction in the trajectory's frame, such as [0,0,1]; null estimates it
camera_height: null # for frame=floor: the camera's median height in metres, if the floor was not in view
device: auto # for the networks and the projection: auto, cpu, cuda or cuda:N
out: null # the run directory; null picks outputs/export/<time>
