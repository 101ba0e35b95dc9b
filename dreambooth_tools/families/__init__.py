"""The model families. Each states its facts and overrides a few methods, and nothing outside asks which it is."""
