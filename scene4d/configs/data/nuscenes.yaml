# nuScenes, in the layout of its archives.
domain: driving # selects Foundation4D
split: null # one split for both training and validation, such as mini_val; null uses the two below
train_split: train # the split for training; or a list of clips, or a .txt file with one on each line
val_split: val # the split for validation and prediction
labels_dir: null # the output of `scene4d label`
levelled: false # with labels_dir: give the poses the elevation that nuScenes lacks
class_map: null # renames, merges or drops box classes, such as {bus: truck, barrier: null}
# Every other key is an argument of the source.
_target_: scene4d.datamodules.driving.nuscenes.source.NuScenes
root: ??? # holds samples/ and the split's tables: v1.0-trainval/, v1.0-mini/ or v1.0-test/
sweeps: false # also use the unlabelled frames and scans between the 2 Hz keyframes
occupancy: none # the occupancy benchmark: none, openoccupancy or occ3d
occupancy_dir: null # its labels; null is nuScenes-Occupancy/ or gts/ under root
skip_missing: false # leave out the scenes whose sensor files have not been unpacked
cameras: null # a list of cameras, the reference camera first; null takes all six
