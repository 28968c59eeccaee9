"""Speed, as ratios to the usual way, measured in one run."""
