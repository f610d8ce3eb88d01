# Stage 3: the Gaussian head alone. The paper gives no step count.
defaults:
  - long

name: gaussians
trains: gaussians
steps: 20000
learning_rate: 1.0e-4
