"""From a base's name to a loaded family."""
