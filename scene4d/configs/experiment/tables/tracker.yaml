title: Foundation4D, Table 10. The tracker's steps
verb: predict
generated: clips
set: [experiment=f4d/tracking]
differs: [other data and weights (the paper's are not public)]
columns: {HOTA %: tracking/HOTA}
rows:
  velocity: {label: predicted velocity, set: [tracker=velocity], published: {HOTA %: "41.4"}}
  filtered: {label: + Kalman filter, set: [tracker=filtered], published: {HOTA %: "42.1"}}
  full: {label: + RTS smoothing, set: [tracker=full], published: {HOTA %: "43.6"}}
