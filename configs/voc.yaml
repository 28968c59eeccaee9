# PASCAL VOC 2012 with SBD's additions. The defaults are VOC's recipe already.
dataset:
  classes: [aeroplane, bicycle, bird, boat, bottle, bus, car, cat, chair, cow, diningtable,
            dog, horse, motorbike, person, pottedplant, sheep, sofa, train, tvmonitor]
  archives:
    - urls:
        - https://thor.robots.ox.ac.uk/pascal/VOC/voc2012/VOCtrainval_11-May-2012.tar
        - http://host.robots.ox.ac.uk/pascal/VOC/voc2012/VOCtrainval_11-May-2012.tar
      md5: 6cd6e144f989b92b3379bac3b3de84fd
    - urls: [https://www2.eecs.berkeley.edu/Research/Projects/CS/vision/grouping/semantic_contours/benchmark.tgz]
      md5: 82b4d87ceb2ed10f6038a1cba92111cb
      stand_in: trainaug.txt
