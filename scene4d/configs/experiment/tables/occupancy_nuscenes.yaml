title: Foundation4D, Table 12. OpenOccupancy
verb: train
generated: training
set: [experiment=f4d/openoccupancy]
differs: [another initialisation (the paper's pretrained weights are not public)]
columns: {IoU %: occupancy/iou, mIoU %: occupancy/miou}
rows:
  spsc: {label: SPSC-temporal, published: {IoU %: "25.5", mIoU %: "16.2"}}
  foundation4d: {label: Foundation4D, set: [], published: {IoU %: "27.4", mIoU %: "18.1"}}
