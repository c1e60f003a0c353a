"""Seeded steps of augmentation, and the order in which they run."""
