"""Generating with the LoRAs of a finished run, without the script that trained them."""
