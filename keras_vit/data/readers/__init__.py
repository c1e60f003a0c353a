"""Where images and labels come from: folders, archives, label files, TFDS and the sample."""
