"""The jobs before and after training. Each module is a command, and imports the trainer."""
