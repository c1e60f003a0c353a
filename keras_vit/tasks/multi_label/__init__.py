"""The task "multi_label", and its report."""
