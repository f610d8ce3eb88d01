title: Foundation4D, Table 16. Combinations of training tasks
verb: train
generated: training
set: [experiment=f4d/openoccupancy]
paper: [stage.steps=80000]
differs: [other data and weights (the paper's are not public)]
columns:
  {AbsRel: depth/abs_rel, ATE cm: trajectory/ate_cm, mAP %: detection/mAP, IoU %: occupancy/iou, mIoU %: occupancy/miou}
rows:
  geo: {set: [tasks=geo], published: {ATE cm: "5.00"}}
  det: {set: [tasks=det], published: {mAP %: "40.94"}}
  occ: {set: [tasks=occ], published: {mIoU %: "11.00"}}
  geo_det: {set: [tasks=geo_det], published: {ATE cm: "4.38"}}
  geo_occ: {set: [tasks=geo_occ], published: {mIoU %: "11.82"}}
  det_occ: {set: [tasks=det_occ]}
  geo_det_occ: {set: [tasks=geo_det_occ], published: {mAP %: "42.14", mIoU %: "11.53"}}
