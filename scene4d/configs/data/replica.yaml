# ReplicaOcc, with its own sequences or NICE-SLAM's.
domain: indoor # eval runs FreeOcc
scored: [ceiling, floor, wall, window, chair, bed, sofa, table] # the classes in mIoU; all 101 compete for each voxel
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
classes:
  [backpack, base-cabinet, basket, bathtub, beam, beanbag, bed, bench, bike, bin, blanket, blinds, book, bottle, box,
   bowl, camera, cabinet, candle, chair, chopping-board, clock, cloth, clothing, coaster, comforter,
   computer-keyboard, cup, cushion, curtain, ceiling, cooktop, countertop, desk, desk-organizer, desktop-computer,
   door, exercise-ball, faucet, floor, handbag, hair-dryer, handrail, indoor-plant, knife-block, kitchen-utensil,
   lamp, laptop, major-appliance, mat, microwave, monitor, mouse, nightstand, pan, panel, paper-towel, phone, picture,
   pillar, pillow, pipe, plant-stand, plate, pot, rack, refrigerator, remote-control, scarf, sculpture, shelf, shoe,
   shower-stall, sink, small-appliance, sofa, stair, stool, switch, table, table-runner, tablet, tissue-paper, toilet,
   toothbrush, towel, tv-screen, tv-stand, umbrella, utensil-holder, vase, vent, wall, wall-cabinet, wall-plug,
   wardrobe, window, rug, logo, bag, set-of-clothing]
