backbone: resnet101
