# nuScenes and Waymo mixed: each batch comes from one of them, by weight. Validation uses the first.
# Give data.sources.nuscenes.root=DIR data.sources.waymo.root=DIR.
defaults:
  - nuscenes@sources.nuscenes
  - waymo@sources.waymo
  - _self_

domain: driving # selects Foundation4D
sources: # each dataset's keys, and its sampling weight
  nuscenes: {weight: 1.0}
  waymo: {weight: 1.0}
