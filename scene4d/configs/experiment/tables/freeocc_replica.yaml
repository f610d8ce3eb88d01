title: FreeOcc, Table III. ReplicaOcc
verb: eval
generated: rooms
set: [experiment=freeocc/replica]
notes: [Our SLAM stands in for DROID-SLAM and SigLIP 2 with DINOv2 for Trident on CLIP.]
columns:
  IoU %: occupancy/iou
  mIoU %: occupancy/miou
  ceiling %: occupancy/iou/ceiling
  wall %: occupancy/iou/wall
  chair %: occupancy/iou/chair
  sofa %: occupancy/iou/sofa
  table %: occupancy/iou/table
rows:
  embodiedocc:
    label: EmbodiedOcc
    published:
      {IoU %: "22.91", mIoU %: "0.00", ceiling %: "0.00", wall %: "0.00", chair %: "0.00", sofa %: "0.01", table %: "0.01"}
  gausstr:
    label: GaussTR
    published:
      {IoU %: "15.01", mIoU %: "0.01", ceiling %: "0.00", wall %: "0.10", chair %: "0.00", sofa %: "0.00", table %: "0.00"}
  mono:
    label: FreeOcc monocular
    set: [mode=mono]
    published:
      {IoU %: "46.81", mIoU %: "16.93", ceiling %: "19.38", wall %: "38.23", chair %: "15.11", sofa %: "25.07", table %: "16.46"}
  rgbd:
    label: FreeOcc RGB-D
    set: [mode=rgbd]
    published:
      {IoU %: "55.65", mIoU %: "20.90", ceiling %: "17.80", wall %: "44.33", chair %: "20.76", sofa %: "34.90", table %: "24.48"}
