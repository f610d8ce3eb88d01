# EmbodiedOcc-ScanNet, and anything else with NYUv2's 11 occupancy classes in that layout.
domain: indoor # eval runs FreeOcc
scored: null # the classes in mIoU; null takes all
top_k: [] # also report mIoU over so many classes, ranked by frequency and by score
alignment: poses # fit positions and viewing directions; sim3 is the published protocol
saved_dir: null # score DIR/<scene>/gaussians.ply and trajectory.txt of any system, and map nothing
cut_at_missing_pose: false # true stops at the first frame without a pose, or else before the last, as FreeOcc's code
# Every other key is an argument of the benchmark.
_target_: scene4d.datamodules.indoor.benchmarks.OccupancyBenchmark
root: ??? # holds global_occ_package/<scene>.pkl
sequences_dir: null # holds a recording per scene; null is root/sequences
scenes: null # a list; null takes all that have ground truth
scenes_file: null # or a file with one per line
depth_scale: null # stored depth units per metre; null takes each recording's own
poses: {} # how the poses are stored, with the keys of map's poses, such as +data.poses.axes=opengl
skip_checks: false # true does not test depth and poses against the frames
# The names of the labels 1, 2, ...
classes: [ceiling, floor, wall, window, chair, bed, sofa, table, tvs, furniture, objects]
