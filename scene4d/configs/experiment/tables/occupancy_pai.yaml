title: Foundation4D, Table 13. Occupancy on PAI
verb: eval
generated: windows
set: [experiment=f4d/pai]
differs: [another initialisation (the paper's pretrained weights are not public)]
columns: {IoU %: occupancy/iou, mIoU %: occupancy/miou, mIoU over 50 m %: occupancy/miou/over_50m}
rows:
  foundation4d: {label: Foundation4D, set: [], published: {IoU %: "31.5", mIoU %: "14.1", mIoU over 50 m %: "6.9"}}
