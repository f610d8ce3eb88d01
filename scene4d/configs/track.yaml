# Turn a detection submission into a tracking submission, and score it where there is ground truth.
#
#   scene4d track results=detections.json data=nuscenes data.root=DIR data.split=mini_val
#
# Writes tracks.json. Each step can be disabled, as in tracker.smooth=false; tracker=greedy is the baseline.
defaults:
  - data: nuscenes
  - tracker: full
  - _self_

out: null # the run directory; null picks outputs/track/<time>
results: ??? # detections in the nuScenes submission format
subset: false # true tracks the samples that the file and the split share, and records that in the protocol
