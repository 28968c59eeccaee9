# Your own photos. `data` is their folder; `dataset.tags` and `dataset.truth` are optional.
dataset: {layout: folder}
shards: 64
# A CNN that trains for too few steps loses its objects, however few the photos are.
rough_classifier: &classifier
  solver: {step_range: [1500, 200000]}
classifier: *classifier
segmenter:
  solver: {epochs: 30, step_range: [5000, 40000]}
