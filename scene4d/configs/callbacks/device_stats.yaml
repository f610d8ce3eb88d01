# Logs the memory statistics of the device; on the CPU it needs the package psutil.
device_stats:
  _target_: pytorch_lightning.callbacks.DeviceStatsMonitor
