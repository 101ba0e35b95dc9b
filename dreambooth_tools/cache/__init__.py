"""Encoded prompts and crops, in main memory and on disk."""

from dreambooth_tools.cache.encoded import Cache, LoadedImages, fill_cache, find_workload
