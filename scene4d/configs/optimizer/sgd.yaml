# Stochastic gradient descent with momentum.
lr: null # replaces stage.learning_rate in every stage
weight_decay: null # replaces stage.weight_decay in every stage
layer_decay: 1.0 # layer-wise learning rate decay: each encoder block learns at this multiple of the next one's rate
ema_decay: null # such as 0.999: validate and save an exponential moving average (EMA) of the weights
# Every other key is an argument of the optimizer.
_target_: torch.optim.SGD
momentum: 0.9 # decay rate of the velocity
nesterov: false # use Nesterov momentum
