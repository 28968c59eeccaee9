# The paper's chain, cut to two hours or less on two CPU cores for 1,500 images.
# docs/results.md has its scores, and the reasons for the solvers, balance and background powers.
backbone: &backbone resnet18.a1_in1k
teacher: *backbone
shards: 4
classifier:
  backbone: *backbone
  output_stride: 16
  solver: {batch: 8, epochs: 4, lr: 0.02, new_layer_factor: 20, momentum: 0.9}
  long_side: [224, 384]
  crop: 224
cams: {scales: [0.5, 0.75], flip: false}
pseudo_masks: {background_power: 5}
segmenter:
  output_stride: 16
  head: {channels: 128, aux_channels: 64}
  solver: {optimizer: adamw, batch: 8, iterations: 3200, lr: 0.001, lr_floor: 0, new_layer_factor: 2}
  balance: 0.5
  fit: [1024, 224]
  scale_range: [0.75, 1.5]
  crop: 192
inference: {scales: [1, 1.5], flip: false, window: 384, stride: 320}
voc: &with_rough_masks
  rough_classifier:
    backbone: *backbone
    output_stride: 16
    solver: {batch: 8, epochs: 3, lr: 0.02, new_layer_factor: 20, momentum: 0.9}
    dropout: 0
    long_side: [176, 288]
    crop: 176
  rough_masks: {background_power: 8}
  multi_crop: {scales: [0.5, 0.6, 0.75], stride: 150}
custom: *with_rough_masks
