title: FreeOcc, Table VII. True poses and closed-set labels, RGB-D ScanNet
verb: eval
generated: rooms
set: [experiment=freeocc/gap]
notes: [Our SLAM stands in for DROID-SLAM and SigLIP 2 with DINOv2 for Trident on CLIP.]
columns: {IoU %: occupancy/iou, mIoU %: occupancy/miou}
rows:
  default: {label: FreeOcc, set: [semantics=default], published: {IoU %: "34.40", mIoU %: "15.84"}}
  poses: {label: true poses, set: [semantics=default, slam=given], published: {IoU %: "45.06", mIoU %: "21.34"}}
  closed: {label: closed set, set: [semantics=labels], needs: semantics.labels_dir, published: {mIoU %: "20.42"}}
  both: {set: [semantics=labels, slam=given], needs: semantics.labels_dir, published: {IoU %: "45.03", mIoU %: "27.39"}}
