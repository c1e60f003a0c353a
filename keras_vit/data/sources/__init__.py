"""Where a split's images are: in files, in an array, in a stream, or in two of these."""
