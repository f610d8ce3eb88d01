# A hyperparameter search with Optuna's tree-structured Parzen estimator. It samples the overrides that -m sweeps.
sampler: tpe
metric: null # the name in metrics.json to optimise, such as depth/abs_rel; null takes monitor=
direction: null # minimize or maximize; null follows from the name of a built-in metric
trials: 20 # in total; raise it to continue a finished search
parallel: null # trials launched together; null takes as many as the local launcher runs at once, else 1
seed: 0 # of the sampler
