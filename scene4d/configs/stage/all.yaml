# The four stages in turn; without the Gaussian head, the first two. Set one as stage.long.steps=N.
defaults:
  - short@short
  - long@long
  - gaussians@gaussians
  - joint@joint
