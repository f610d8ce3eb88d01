title: FreeOcc, Table VIII. mIoU over ReplicaOcc's top classes
verb: eval
generated: rooms
set: [experiment=freeocc/top_k, "data.top_k=[10,20,30,40]"]
notes:
  - Our SLAM stands in for DROID-SLAM and SigLIP 2 with DINOv2 for Trident on CLIP.
  - The paper ranks classes by frequency. Its code ranks them by score.
columns:
  top 10 %: occupancy/miou_top10_by_frequency
  top 20 %: occupancy/miou_top20_by_frequency
  top 30 %: occupancy/miou_top30_by_frequency
  top 40 %: occupancy/miou_top40_by_frequency
  best 10 %: occupancy/miou_top10_by_score
  best 20 %: occupancy/miou_top20_by_score
  best 30 %: occupancy/miou_top30_by_score
  best 40 %: occupancy/miou_top40_by_score
rows:
  freeocc:
    label: FreeOcc
    set: []
    published: {top 10 %: "31.06", top 20 %: "23.02", top 30 %: "16.57", top 40 %: "12.01"}
