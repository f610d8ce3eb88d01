title: Foundation4D, Table 11. Tracking with true and predicted poses
verb: predict
generated: clips
set: [experiment=f4d/tracking]
differs: [other data and weights (the paper's are not public)]
columns: {HOTA %: tracking/HOTA}
rows:
  reference: {label: true poses, set: [poses=reference], published: {HOTA %: "43.6"}}
  predicted: {label: predicted poses, set: [poses=predicted], published: {HOTA %: "40.5"}}
