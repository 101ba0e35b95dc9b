"""Generating pictures, and scoring them."""
