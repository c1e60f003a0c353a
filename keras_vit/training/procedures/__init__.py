"""How a run learns: from labels, from the images alone, or from a teacher alone."""
