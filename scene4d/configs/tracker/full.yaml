# The offline multi-object tracker with every step enabled.
_target_: scene4d.tracking.tracker.MultiObjectTracker
kalman: true # a constant-velocity Kalman filter; false extrapolates a track's last box at its own velocity
hungarian: true # optimal assignment; false matches greedily, in order of score
reconnect: true # a second pass joins track fragments, and links fast objects that have no measured velocity
interpolate: true # fill the frames that a track skips
smooth: true # RTS smoothing of position and velocity; smoothed height and heading; the median size
suppress: true # first drop each box whose centre lies in a higher-scoring box of its class
min_score: 0.3 # boxes with a lower score are not tracked
min_boxes: 3 # shorter tracks are dropped
short_gap: 0.8 # seconds for which an object may be undetected in the first pass
long_gap: 1.67 # the same, in the second pass
position_noise: 0.3 # standard deviation of a detection's position, in metres
range_noise: 0.02 # further noise along the line of sight, per metre of range; 0 suits a LiDAR detector
velocity_noise: 1.5 # m/s, correlated over a second; null ignores reported velocities. Exact zeros are always ignored
max_distance: 4.0 # the gate in metres when kalman=false
