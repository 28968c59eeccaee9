# Defaults for a segmenter that is an MLP on a frozen encoder's features.
segmenter:
  head: {channels: 256, dropout: 0}
  pixels: 64
  label_pixels: 16384
  balance: 0.75
  solver:
    optimizer: adamw
    schedule: one_cycle
    batch: 32
    epochs: 16
    step_range: [300, 10000]
    lr: 0.003
    lr_floor: 0
    weight_decay: 0.3
inference: {encoder_scale: 1.5, smoothing: 0.75}
