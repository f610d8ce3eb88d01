# The baseline: greedy nearest-centre matching, on the same boxes as the full tracker.
defaults:
  - full
  - _self_

kalman: false
hungarian: false
reconnect: false
interpolate: false
smooth: false
