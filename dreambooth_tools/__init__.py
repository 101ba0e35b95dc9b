"""The library behind train_dreambooth_lora.py, and the commands for before and after training."""

__version__ = "0.3.0"
