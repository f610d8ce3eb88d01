title: Foundation4D, Table 3. Rig on Waymo
verb: eval
generated: windows
paper: [data=waymo, validation.window=48, validation.overlap=5]
differs: [another initialisation (the paper's pretrained weights are not public)]
columns: {mAA@15 %: rig/mAA@15}
rows:
  foundation4d: {label: Foundation4D, set: [], published: {mAA@15 %: "83.54"}}
