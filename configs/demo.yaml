# Drawn pictures.
dataset:
  classes: [stripes, dots, checks, zigzags]
shards: 2
