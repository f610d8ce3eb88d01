title: FreeOcc, Table VI. Other SLAM systems and semantics, monocular ScanNet
verb: eval
generated: rooms
set: [experiment=freeocc/backbones]
notes: [Rows take our SLAM and SigLIP 2 with DINOv2 unless they name another. The paper takes DROID-SLAM and Trident.]
columns: {IoU %: occupancy/iou, mIoU %: occupancy/miou, frames/s: speed/frames_per_s}
rows:
  default: {label: our SLAM, set: []}
  droid:
    label: DROID-SLAM
    set: [slam=droid]
    needs: slam.reconstruction_path
    published: {IoU %: "31.29", mIoU %: "13.86", frames/s: "25.3"}
  mast3r:
    label: MASt3R-SLAM
    set: [slam=mast3r]
    needs: slam.trajectory_file
    published: {IoU %: "33.80", mIoU %: "15.66"}
  vggt: {label: VGGT-SLAM, published: {IoU %: "33.09", mIoU %: "15.90", frames/s: "45.2"}}
  foundation4d: {label: Foundation4D as SLAM, set: [slam=foundation4d], needs: slam.predictor.checkpoint}
  trident: {label: Trident, set: [semantics=trident], published: {mIoU %: "13.86"}}
  seem: {label: SEEM, set: [semantics=features], needs: semantics.features_dir, published: {mIoU %: "8.35"}}
  dinov2: {label: DINOv2, set: [semantics=features], needs: semantics.features_dir, published: {mIoU %: "8.18"}}
