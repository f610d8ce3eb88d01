title: Foundation4D, Table 2. Depth on Waymo
verb: train
generated: training
set: [experiment=f4d/waymo_geometry]
differs: [another initialisation (the paper's pretrained weights are not public)]
columns: {AbsRel: depth/abs_rel, delta 1.25 %: depth/delta_1.25}
rows:
  geoup: {label: GeoUP, published: {AbsRel: "0.13", delta 1.25 %: "87.30"}}
  foundation4d: {label: Foundation4D, set: [], published: {AbsRel: "0.09", delta 1.25 %: "91.97"}}
