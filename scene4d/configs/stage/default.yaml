# Stage 1's settings for every head that is built, so that tasks=all also trains its Gaussians.
defaults:
  - short

trains: all
