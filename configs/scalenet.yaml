backbone: scalenet
