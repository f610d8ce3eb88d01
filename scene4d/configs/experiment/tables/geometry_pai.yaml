title: Foundation4D, Table 4. Trajectory and depth on PAI
verb: predict
generated: clips
set: [experiment=f4d/assembly]
differs: [another initialisation (the paper's pretrained weights are not public)]
columns: {ATE cm: trajectory/ate_cm, AbsRel: depth/abs_rel}
rows:
  vggt: {label: fine-tuned VGGT, published: {ATE cm: "111.12"}}
  stitch: {label: stitching, set: [assembly=stitch_masked], published: {ATE cm: "78.06"}}
  pose_graph: {label: pose graph with motion prior, set: [assembly=pose_graph_motion], published: {ATE cm: "52.75"}}
