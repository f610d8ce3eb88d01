# Random search, the default for a sweep with an interval. Without a metric it only runs the trials.
defaults:
  - tpe

sampler: random
