title: Foundation4D, Table 3. Trajectory on nuScenes
verb: predict
generated: clips
set: ["export=[]", gaussian_interval=10]
paper: [data=nuscenes]
differs: [another initialisation (the paper's pretrained weights are not public)]
columns: {ATE cm: trajectory/ate_cm}
rows:
  dvgt: {label: DVGT-1, published: {ATE cm: "30.54"}}
  foundation4d: {label: Foundation4D, set: [], published: {ATE cm: "17.48"}}
