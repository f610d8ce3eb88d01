# Keeps several checkpoints, ranked by the monitored metric.
model_checkpoint:
  _target_: pytorch_lightning.callbacks.ModelCheckpoint
  monitor: ${oc.select:monitor,null} # a validation metric
  mode: ${oc.select:monitor_mode,auto} # min or max; auto follows the metric
  save_top_k: 3 # -1 keeps all
  save_on_train_epoch_end: false # false saves after each validation
