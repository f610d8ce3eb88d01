# Ends a stage when the monitored metric stops improving.
early_stopping:
  _target_: pytorch_lightning.callbacks.EarlyStopping
  monitor: ${oc.select:monitor,null} # a validation metric
  mode: ${oc.select:monitor_mode,auto} # min or max; auto follows the metric
  patience: 3 # validations without an improvement
  min_delta: 0.0 # the smallest change that counts as an improvement
  check_on_train_epoch_end: false # false checks after each validation
