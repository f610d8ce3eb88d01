title: Foundation4D, Table 7. Detection on nuScenes
verb: train
generated: training
set: [experiment=f4d/nuscenes_detection]
differs: [another initialisation (the paper's pretrained weights are not public)]
columns: {mAP %: detection/mAP, NDS %: detection/NDS}
rows:
  geoup: {label: GeoUP-Joint, published: {mAP %: "59.2", NDS %: "65.3"}}
  foundation4d: {label: Foundation4D, set: [], published: {mAP %: "60.9", NDS %: "66.5"}}
