# Stage 4: every head together.
defaults:
  - long

name: joint
trains: all
steps: 10000
learning_rate: 1.0e-5
