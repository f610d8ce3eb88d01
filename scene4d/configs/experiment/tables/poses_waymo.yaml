title: Foundation4D, Table 3. Trajectory on Waymo
verb: predict
generated: clips
set: ["export=[]", gaussian_interval=10]
paper: [data=waymo]
differs: [another initialisation (the paper's pretrained weights are not public)]
columns: {ATE cm: trajectory/ate_cm}
rows:
  dvgt: {label: DVGT-1, published: {ATE cm: "54.55"}}
  foundation4d: {label: Foundation4D, set: [], published: {ATE cm: "23.62"}}
