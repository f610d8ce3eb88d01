# The default semantics, except that a generated room uses its ground-truth labels and so needs no weights.
defaults:
  - default

true_labels_if_generated: true # use a generated room's ground-truth labels
