# The paper's own networks, CAMs and masks. They need weights/resnet38.pth and weights/scalenet.pth.
classifier: {backbone: scalenet}
cams: {windows: true}
pseudo_masks: {background_power: 11}
voc: &with_rough_masks
  rough_classifier: {backbone: resnet38}
custom: *with_rough_masks
coco:
  teacher: scalenet
