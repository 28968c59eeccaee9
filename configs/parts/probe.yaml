# Defaults where the CAMs are the probe's.
pseudo_masks:
  method: threshold
  threshold: 0.42
  crf: {gaussian_sxy: 3, gaussian_weight: 3, bilateral_sxy: 50, bilateral_srgb: 8, bilateral_weight: 2}
