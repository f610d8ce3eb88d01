# Score the predictions of any system by a dataset's official rules.
#
#   scene4d score results=detections.json data=nuscenes data.root=DIR data.split=mini_val
#   scene4d score results=detections.bin data=waymo data.root=DIR
#   scene4d score results=OCCUPANCY_DIR data=nuscenes data.root=DIR data.occupancy=occ3d
#   scene4d score results=DEPTH_DIR data=kitti data.root=DIR
#
# Detections get mAP and NDS, and on Waymo LET-3D-AP. Tracks get AMOTA, AMOTP and HOTA. Occupancy gets mIoU and RayIoU,
# and depth the Eigen metrics. On nuScenes no sensor files are needed.
defaults:
  - data: nuscenes
  - _self_

out: null # the run directory; null picks outputs/score/<time>
results: ??? # a nuScenes submission, a Waymo Objects .bin, or a directory with one file per keyframe
subset: false # true scores the samples that the results and the split share, and records that in the protocol
ranges: [0, 16, 32, 64, 108, 200] # edges of the boxes' distance bands, in metres
waymo_submission: # also write waymo_submission.tar.gz, for the camera-only leaderboard; nothing is uploaded
  account_name: null # the email address registered at waymo.com/open
  method_name: null # unique among that account's methods
  authors: []
  affiliation: null
  description: null
  method_link: null
  past_frames: null # how many earlier frames a prediction uses
  future_frames: null # how many later frames a prediction uses
