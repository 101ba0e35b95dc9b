"""Where a base's files are, and what can be learnt from them without loading any weights."""
