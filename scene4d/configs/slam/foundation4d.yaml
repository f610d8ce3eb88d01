# Align overlapping windows that a Foundation4D checkpoint predicts. `predictor` can be another network.
_target_: scene4d.freeocc.slam.feed_forward.FeedForwardSlam
predictor:
  _target_: scene4d.f4d.monocular.MonocularPredictor
  checkpoint: ??? # trained with the task geo
  interval: 0.5 # seconds between a window's frames, as given to the model
window: 16 # keyframes per window
overlap: 2 # keyframes that consecutive windows share
flow: 0.04 # keyframe selection: mean optical flow between keyframes, as a fraction of the image width
unsure_share: 0.25 # fraction of a window's predicted depths, the least confident, that is dropped
