# The Kalman filter without smoothing.
defaults:
  - full
  - _self_

smooth: false
