"""The task "classification", and its report."""
