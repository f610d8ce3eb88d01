title: Foundation4D, Table 2. Depth on nuScenes
verb: train
generated: training
set: [experiment=f4d/nuscenes_geometry]
differs: [another initialisation (the paper's pretrained weights are not public)]
columns: {AbsRel: depth/abs_rel, delta 1.25 %: depth/delta_1.25}
rows:
  geoup: {label: GeoUP, published: {AbsRel: "0.19", delta 1.25 %: "80.05"}}
  foundation4d: {label: Foundation4D, set: [], published: {AbsRel: "0.15", delta 1.25 %: "86.44"}}
