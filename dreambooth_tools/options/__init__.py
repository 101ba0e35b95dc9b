"""Declaring flags, reading them from the command line or a config file, and checking them against each other."""
