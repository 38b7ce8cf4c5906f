"""Optimizer steps: mixed precision, gradient accumulation, CUDA graphs and device-resident data."""
