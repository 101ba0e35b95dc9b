"""Fitting a run into --gpu_memory_gb, by trying its steps and samples under different memory options."""
