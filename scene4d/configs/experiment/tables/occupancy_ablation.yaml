title: Foundation4D, Table 14. Occupancy ablation
verb: train
generated: training
set: [experiment=f4d/openoccupancy]
differs: [other data and weights (the paper's are not public)]
columns: {IoU %: occupancy/iou, mIoU %: occupancy/miou}
notes: [The paper's other rows are not known to us.]
rows:
  lss: {label: LSS, set: [model.lifting=lss], published: {IoU %: "24.03"}}
  deformable: {label: deformable BEV attention, set: [model.lifting=deformable], published: {IoU %: "27.08"}}
