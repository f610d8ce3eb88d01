title: Foundation4D, Table 6. Joining windows
verb: predict
generated: clips
set: [experiment=f4d/assembly]
differs: [other data and weights (the paper's are not public)]
columns: {ATE cm: trajectory/ate_cm}
rows:
  stitch: {label: stitching, set: [assembly=stitch], published: {ATE cm: 69.53†}}
  stitch_masked: {label: stitching without the sky, set: [assembly=stitch_masked], published: {ATE cm: "65.55"}}
  pose_graph: {label: pose graph, set: [assembly=pose_graph], published: {ATE cm: "33.11"}}
  pose_graph_motion: {label: + motion prior, set: [assembly=pose_graph_motion], published: {ATE cm: "31.26"}}
