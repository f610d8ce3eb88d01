title: FreeOcc, Table II. EmbodiedOcc-ScanNet
verb: eval
generated: rooms
set: [experiment=freeocc/scannet]
notes: [Our SLAM stands in for DROID-SLAM and SigLIP 2 with DINOv2 for Trident on CLIP.]
columns: {IoU %: occupancy/iou, mIoU %: occupancy/miou}
rows:
  embodiedocc_plus: {label: EmbodiedOcc++, published: {IoU %: "52.2", mIoU %: "43.60"}}
  roboocc: {label: RoboOcc, published: {IoU %: "53.3", mIoU %: "44.05"}}
  gaussianocc: {label: GaussianOcc, published: {IoU %: "10.17", mIoU %: "4.34"}}
  gausstr: {label: GaussTR, published: {IoU %: "15.63", mIoU %: "4.95"}}
  mono: {label: FreeOcc monocular, set: [mode=mono], published: {IoU %: "31.29", mIoU %: "13.86"}}
  rgbd: {label: FreeOcc RGB-D, set: [mode=rgbd], published: {IoU %: "34.40", mIoU %: "15.84"}}
