# A linear warm-up, and a cosine decay over the steps of each stage.
_target_: scene4d.f4d.optimisation.make_warmup_scheduler
decay: cosine # or linear, constant
warmup_steps: null # null: 5% of the steps, at most 2,000
min_lr_ratio: 0.01 # the last learning rate as a fraction of the peak
