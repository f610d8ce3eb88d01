title: FreeOcc, Table IV. Geometry against 3DGS-SLAM systems
verb: eval
generated: rooms
set: [experiment=freeocc/replica, projection.scale=null]
differs: [one benchmark where the paper averages ReplicaOcc and ScanNet]
columns: {IoU %: occupancy/iou}
rows:
  best_mono: {label: DROID-Splat monocular, published: {IoU %: "22.34"}}
  best_rgbd: {label: best other RGB-D system, published: {IoU %: "29.37"}}
  saved: {label: saved Gaussians, set: [experiment=freeocc/splat_slam, semantics=none], needs: data.saved_dir}
  mono: {label: FreeOcc monocular, set: [mode=mono, semantics=none], published: {IoU %: "39.34"}}
  rgbd: {label: FreeOcc RGB-D, set: [mode=rgbd, semantics=none], published: {IoU %: "45.24"}}
