# Logs the learning rate of each parameter group.
learning_rate_monitor:
  _target_: pytorch_lightning.callbacks.LearningRateMonitor
  logging_interval: step # or epoch
