# Lightning's Rich progress bar in place of the default; needs the package rich.
progress_bar:
  _target_: pytorch_lightning.callbacks.RichProgressBar
