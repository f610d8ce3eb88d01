# AdamW. Only weight matrices decay.
lr: null # replaces stage.learning_rate in every stage
weight_decay: null # replaces stage.weight_decay in every stage
layer_decay: 1.0 # layer-wise learning rate decay: each encoder block learns at this multiple of the next one's rate
ema_decay: null # such as 0.999: validate and save an exponential moving average (EMA) of the weights
# Every other key is an argument of the optimizer.
_target_: torch.optim.AdamW
betas: [0.9, 0.95] # decay rates of the first and second moments
eps: 1.0e-8 # added to the denominator
