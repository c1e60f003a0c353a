"""The task "segmentation", and its report."""
