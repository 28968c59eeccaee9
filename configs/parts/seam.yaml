# Defaults where the CAMs are SEAM's. PMM's background power of 11, which as_published.yaml has,
# needs sharper CAMs than timm's backbones gave: docs/results.md has the scores.
pseudo_masks: {background_power: 3}
