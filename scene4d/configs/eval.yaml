# Score a Foundation4D checkpoint on a driving dataset, or FreeOcc on an indoor benchmark.
defaults:
  - _self_
  - data: street
  - attention: auto
  - trainer: default
  - callbacks: none
  - logger: csv
  - validation: default
  - slam: default
  - semantics: default
  - projection: default
  - mapper: default
  - experiment: null

out: null # the run's directory; null picks outputs/eval/<time>
checkpoint: null # a checkpoint, run directory, model directory or Hugging Face name; FreeOcc needs none
extra_heads: {} # your own heads that the checkpoint was trained with
compile: auto # torch.compile; auto compiles on a GPU, for large images; or true, false
fp8: false # the backbone's matrix products in 8 bits: faster and less exact; for Ada, Hopper and later GPUs
image_size: null # [height, width] of the model's input, in multiples of 28; null is that of its training
causal: false # predict each keyframe from the window that ends there, and from no later frame
loader:
  workers: null # processes per rank; null chooses by the cores and the device
