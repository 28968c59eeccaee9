# Detectron2's ResNet-50 FPN, with the weighted loss. train_net.py sets the number of classes.
MODEL:
  META_ARCHITECTURE: WeightedSemanticSegmentor
  WEIGHTS: detectron2://ImageNetPretrained/MSRA/R-50.pkl
  BACKBONE: {NAME: build_resnet_fpn_backbone}
  RESNETS: {DEPTH: 50, OUT_FEATURES: [res2, res3, res4, res5]}
  FPN: {IN_FEATURES: [res2, res3, res4, res5]}
  SEM_SEG_HEAD: {NAME: WeightedSemSegHead}
DATASETS:
  TRAIN: [uwt_train]
  TEST: [uwt_val]
INPUT:
  MIN_SIZE_TRAIN: [256, 1024]
  MIN_SIZE_TRAIN_SAMPLING: range
  MAX_SIZE_TRAIN: 2048
  MIN_SIZE_TEST: 512
  CROP: {ENABLED: true, TYPE: absolute, SIZE: [512, 512]}
SOLVER:
  IMS_PER_BATCH: 16
  BASE_LR: 0.005
  MAX_ITER: 20000
  STEPS: [14000, 18000]
OUTPUT_DIR: results/resnet_fpn
