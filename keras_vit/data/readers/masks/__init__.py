"""Readers of segmentation data: one for each layout, and what the masks' values mean."""
