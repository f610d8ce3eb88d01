title: Foundation4D, Table 5. Cumulative geometry ablation
verb: train
generated: training
set: [experiment=f4d/waymo_geometry]
differs: [other data and weights (the paper's are not public)]
columns:
  {ATE cm: trajectory/ate_cm, rig translation cm: rig/translation_cm, rig mAA@15 %: rig/mAA@15, AbsRel: depth/abs_rel_aligned}
notes: [AbsRel is median-aligned because the first three rows have no metric scale.]
rows:
  baseline:
    set:
      [model.cross_attention=global, model.pose_layout=per_image, loss.metric_scale=false, loss.relative=0,
       model.semantics=false]
    published: {ATE cm: 128.48†}
  factorised:
    label: + factorised attention
    set: [model.pose_layout=per_image, loss.metric_scale=false, loss.relative=0, model.semantics=false]
    published: {ATE cm: 149.88†, rig translation cm: "7.75"}
  rig_ego:
    label: + rig and ego poses
    set: [loss.metric_scale=false, loss.relative=0, model.semantics=false]
    published: {ATE cm: "141.72", rig translation cm: "5.00", rig mAA@15 %: "77.91"}
  metric: {label: + metric scale, set: [loss.relative=0, model.semantics=false], published: {ATE cm: "70.67"}}
  relative: {label: + relative pose loss, set: [model.semantics=false], published: {ATE cm: 69.81†}}
  semantics: {label: + semantics, set: [], published: {ATE cm: 69.53†}}
