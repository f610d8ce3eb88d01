title: Foundation4D, Table 8. Detection ablation
verb: train
generated: training
set: [experiment=f4d/nuscenes_detection]
differs: [other data and weights (the paper's are not public)]
columns: {mAP %: detection/mAP, NDS %: detection/NDS}
notes: [The paper's figures and the order of its rows are not known to us.]
rows:
  baseline: {set: [model.deformable=false, model.denoising_groups=0, model.detection_2d=false]}
  deformable: {label: + deformable sampling, set: [model.denoising_groups=0, model.detection_2d=false]}
  denoising: {label: + query denoising, set: [model.detection_2d=false]}
  detection_2d: {label: + 2D head, set: []}
