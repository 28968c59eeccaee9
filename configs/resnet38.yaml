backbone: resnet38
