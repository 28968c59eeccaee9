"""Datasets, images, masks and stored formats."""
