"""The length of a run, its optimizers and their schedules."""
