# Small heads on a frozen DINOv2 encoder: the same chain, for a CPU or one small GPU.
# configs/parts/ has the defaults of these parts.
cam_source: probe
segmenter: {kind: mlp}
underfit: {beta: 0}
stack:
  rival_odds: [0.1, 0.01]
  cam_thresholds: [0.2, 0.7]
# Chosen on VOC's masked training images. They cost thin classes and regions accuracy.
voc:
  first_segmenter: {balance: 0.25}
  final_segmenter: {solver: {weight_decay: 1.5}}
