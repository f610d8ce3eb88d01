# Augmentation of training windows. 0 disables each.
zoom: 0.1 # half of the windows are enlarged by up to this fraction, and then cropped
zoom_out: 0.0 # half of the others are shrunk by up to this fraction, and then padded
colour: 0.1 # the largest change of each camera's gain and gamma
saturation: 0.0 # the largest relative change of each camera's saturation
flip: 0.0 # the probability of mirroring the images, the rig and the scene
rotation: 0.0 # the largest rotation of rig and scene about the vertical axis, in radians
scale: 0.0 # the largest change of the log of the scene's scale
reverse: 0.0 # the probability of playing a window backwards
cameras: 0 # camera dropout: keep this many random cameras of each window
mask_unseen: false # ignore boxes and voxels outside every augmented image; camera dropout always does
