# Make dense depth, occupancy and image semantics from LiDAR.
#
#   scene4d label data=nuscenes data.root=DIR data.split=mini_val out=LABELS
#   scene4d train data=nuscenes data.root=DIR data.split=mini_val data.labels_dir=LABELS tasks=all
#
# Without data.split, both the training and the validation split are labelled. The same command resumes.
defaults:
  - data: nuscenes
  - _self_

out: null # the directory for the labels
size: [288, 512] # height and width of depth and semantics
frames: keyframes # the frames to label: keyframes or all
fill: true # interpolate depth between neighbouring points
actor_scans: 10 # scans merged for each moving object
sam: null # such as facebook/sam-vit-base: restrict each moving object's depth to its instance mask; slow without a GPU
grid: # in the vehicle frame; grid=null writes no occupancy
  origin: [-40.0, -40.0, -1.0] # minimum corner, in metres
  voxel_size: 0.4 # metres
  shape: [200, 200, 16] # voxels along x, y and z
workers: 1 # processes, each on its own clips
checks: 3 # frames that are compared with a held-out scan; 0 skips the comparison

# Image semantics, for a dataset that has none: masks_dir if given, else the segmenter, else (segmenter=null) none.
masks_dir: null # holds <clip>/<camera>/<exposure in microseconds>.png
segmenter: # any class with label(image, names)
  _target_: scene4d.freeocc.Segmenter
prompts: # per image class, the phrases that stand for it
  road: [road, asphalt, crosswalk]
  sidewalk: [sidewalk]
  building: [building, window]
  wall: [wall]
  fence: [fence, railing]
  pole: [pole, street lamp]
  traffic_light: [traffic light]
  traffic_sign: [traffic sign]
  vegetation: [tree, bush]
  terrain: [grass]
  sky: [sky, clouds]
  person: [person]
  car: [car]
  truck: [truck]
  bus: [bus]
  train: [train]
  motorcycle: [motorcycle]
  bicycle: [bicycle]
  ego: [car hood]
  other: [water]
