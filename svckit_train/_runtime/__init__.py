"""Devices, seeds, ranks and autograd modes."""
