# The weight of each loss term within its task.
metric_scale: true # false normalises each window's scale
depth: 1.0 # confidence-weighted L1 on depth, and its gradient loss
log_depth: 0.0 # L1 on log depth, which weighs near and far pixels equally; not in the paper
points: 1.0 # the auxiliary pointmap
semantics: 1.0 # cross-entropy of the image classes
rig_rotation: 10.0 # L1 on the rig's quaternions
rig_translation: 10.0 # L1 on the rig's translations
ego_rotation: 10.0 # L1 on the trajectory's quaternions
ego_translation: 10.0 # L1 on the trajectory's translations
relative: 1.0 # relative poses of nearby timestamps, times the two ego weights
box_class: 2.0 # focal loss of the 3D boxes
box_regression: 0.25 # L1 on their centre, size, heading and velocity
box_attribute: 0.2 # cross-entropy of their attributes
denoising: 1.0 # the three box losses on the denoising queries
detection_2d: 1.0 # the 2D head
occupied: 1.0 # binary cross-entropy of occupancy
lovasz: 0.1 # Lovász hinge of occupancy
voxel_class: 1.0 # cross-entropy of the occupied voxels' classes
dice: 1.0 # Dice loss of those classes
bev: 0.5 # which classes each column contains
rgb: 1.0 # L1 on rendered colour
lpips: ${model.lpips_weight} # LPIPS on rendered colour
inverse_distance: 0.1 # L1 on rendered inverse distance
opacity: 2.0 # squared error of rendered alpha against "not sky"
source_rgb: 0.1 # L1 between each Gaussian's colour and its pixel's
normals: 0.05 # cosine distance of the Gaussians' normals
sky: 0.5 # L1 on the sky's colour
colour_response: 0.1 # L1 between each camera's colour response and the identity
