# COCO 2014, and where its recipe differs from VOC's.
dataset:
  layout: coco
  archives:
    - urls: [http://images.cocodataset.org/annotations/annotations_trainval2014.zip]
      md5: 0a379cfc70b0e71301e0f377548639bd
    - urls: [http://images.cocodataset.org/zips/train2014.zip]
      md5: 0da8c0bd3d6becc4dcb32757491aca88
    - urls: [http://images.cocodataset.org/zips/val2014.zip]
      md5: a3d79f5ed8d289b7a7554ce06a5782b3
shards: 64
multi_crop: {enabled: false}
classifier:
  solver: {batch: 8, lr: 0.01}
segmenter:
  solver: {lr: 0.02, iterations: 40000}
underfit: {beta: 0.8, k: 0.8}
stack:
  exponents: [0.4, 0.5, 0.6, 2, 3, 4]
