# Stage 1: the perception heads and the encoder, on short windows.
name: short # names the stage's checkpoint
trains: perception # or gaussians, all
steps: 170000 # optimizer steps; trainer.max_steps or trainer.max_epochs replaces them
learning_rate: 3.0e-4 # the peak of the schedule
encoder_rate: 0.1 # the encoder's learning rate as a multiple of that; 0 freezes the encoder
weight_decay: 0.01 # of weight matrices
window: 4 # timestamps per window
max_stride: 0.267 # the longest interval between them, in seconds: 8 frames at 30 Hz
