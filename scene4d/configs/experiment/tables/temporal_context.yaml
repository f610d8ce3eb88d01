title: Foundation4D, Table 9. Temporal context
verb: predict
generated: clips
set: [experiment=f4d/temporal_context]
differs: [other data and weights (the paper's are not public)]
columns: {mAP %: detection/mAP, HOTA %: tracking/HOTA}
notes: [The paper's HOTA gains 6.89 points from 2 timestamps to 32.]
rows:
  window_2: {label: 2 timestamps, set: [window=2, overlap=1], published: {mAP %: 37.0†}}
  window_8: {label: 8 timestamps, set: [window=8, overlap=1], published: {mAP %: 42.1†}}
  window_16: {label: 16 timestamps, set: [window=16, overlap=1], published: {mAP %: 44.9†}}
  window_32: {label: 32 timestamps, set: [window=32, overlap=1], published: {mAP %: 47.0†}}
  window_48: {label: 48 timestamps, set: [window=48, overlap=1], published: {mAP %: 47.6†}}
