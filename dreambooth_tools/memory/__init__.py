"""Fitting a model into a GPU: fused layers, int8, recomputing, offloading and block swapping."""

from dreambooth_tools.memory.placement import editable_weights
from dreambooth_tools.memory.search import SAMPLING, advice_on_memory, until_it_fits
