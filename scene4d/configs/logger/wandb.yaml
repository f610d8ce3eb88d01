# Weights & Biases: one run for each job.
name: wandb
project: scene4d # as in wandb.init
entity: null # the user or team; null takes the account's default
group: null # null: the name of the sweep's directory
tags: [] # as in wandb.init
offline: false # send nothing, and keep the run under wandb/ for `wandb sync`
log_model: false # upload the last checkpoint as an artifact
