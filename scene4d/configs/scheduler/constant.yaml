# A linear warm-up, and then a constant learning rate. A run that is extended equals a longer run.
_target_: scene4d.f4d.optimisation.make_warmup_scheduler
decay: constant # or cosine, linear
warmup_steps: 100 # steps until the peak
