# TensorBoard event files in logs/.
name: tensorboard
