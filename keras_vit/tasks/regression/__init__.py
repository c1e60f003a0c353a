"""The task "regression", and its report."""
