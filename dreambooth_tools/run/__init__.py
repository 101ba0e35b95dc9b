"""A run under way: its state, its steps' records, its checkpoints and its output folder."""
