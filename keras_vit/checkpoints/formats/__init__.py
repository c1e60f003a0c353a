"""One file for each library's checkpoints: its config, and a table of its tensors."""
