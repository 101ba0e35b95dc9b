"""Encoded prompts and crops, kept in main memory and on disk."""
