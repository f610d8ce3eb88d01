title: Foundation4D, Table 4. Rig on PAI
verb: eval
generated: windows
set: [experiment=f4d/pai]
differs: [another initialisation (the paper's pretrained weights are not public)]
columns: {translation cm: rig/translation_cm, mAA@15 %: rig/mAA@15}
rows:
  vggt: {label: fine-tuned VGGT, published: {translation cm: "29.26", mAA@15 %: "42.50"}}
  foundation4d: {label: Foundation4D, set: [], published: {translation cm: "3.90", mAA@15 %: "88.71"}}
