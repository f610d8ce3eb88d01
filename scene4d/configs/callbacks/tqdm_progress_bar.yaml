# Lightning's tqdm progress bar, which counts the batches of each epoch, in place of the default.
progress_bar:
  _target_: pytorch_lightning.callbacks.TQDMProgressBar
