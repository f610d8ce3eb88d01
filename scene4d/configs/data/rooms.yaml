# Generated rooms, against the surfaces that each walk shows; nothing to download.
# semantics=labels takes the ground-truth labels.
domain: indoor # eval runs FreeOcc
scored: null # the classes in mIoU; null takes all
top_k: [] # also report mIoU over so many classes, ranked by frequency and by score
alignment: poses # fit positions and viewing directions; sim3 is the published protocol
saved_dir: null # score DIR/<scene>/gaussians.ply and trajectory.txt of any system, and map nothing
cut_at_missing_pose: false # true stops at the first frame without a pose, or else before the last, as FreeOcc's code
# Every other key is an argument of the benchmark.
_target_: scene4d.datamodules.generated.room.Rooms
seeds: [101, 102, 103, 104] # one room each
frames: 240 # per room
width: 480 # of the images, in pixels
