# Train Foundation4D, then validate it.
# The same command with the same out= resumes. docs/guides/training.md explains every group.
defaults:
  - _self_
  - model: tiny
  - tasks: geo
  - stage: default
  - data: street
  - augmentation: default
  - loss: default
  - optimizer: adamw
  - scheduler: cosine
  - attention: auto
  - trainer: default
  - callbacks: none
  - logger: csv
  - validation: default
  - experiment: null

out: null # the run's directory; null picks outputs/train/<time>
seed: 0 # of the initial weights, the order of the data and the noise
checkpoint: null # fine-tune: start from this checkpoint, run directory, model directory or Hugging Face name
class_map: null # such as {Van: car}: the checkpoint's class that each class starts from; by default its namesake
vggt_file: null # start from a VGGT checkpoint
extra_heads: {} # your own heads, by name; see docs/guides/extending.md
checkpoint_every: 1000 # steps between saves of last.ckpt; 0 saves only by time and at the end
checkpoint_every_minutes: 15 # also save when so long has passed since the last save; null never does
monitor: null # a validation metric, such as depth/abs_rel: keeps checkpoints/best.ckpt
monitor_mode: auto # min or max; auto knows the built-in metrics
save_pretrained: false # also write the trained model to pretrained/, as config.json and model.safetensors
loader:
  batch_size: 1 # windows per rank
  global_batch: null # windows per optimizer step; gradient accumulation then follows from the number of ranks
  workers: null # processes per rank; null chooses by the cores and the device
  class_balance: 0.0 # the fraction of windows that is drawn for a uniformly chosen box class
task_weights: {geo: 1.0, det: 0.1, occ: 0.2, gs: 4.0} # the weight of each task's loss
learn_task_weights: false # scale the task weights by each task's learned uncertainty
