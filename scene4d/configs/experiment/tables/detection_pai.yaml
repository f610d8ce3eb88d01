title: Foundation4D, Figure 11. Detection and tracking on PAI
verb: predict
generated: clips
set: [experiment=f4d/tracking]
differs: [another initialisation, a mean over all classes where the paper takes five]
columns: {mAP %: detection/mAP, HOTA %: tracking/HOTA}
rows:
  foundation4d: {label: Foundation4D, set: [], published: {mAP %: "38.00", HOTA %: "34.76"}}
