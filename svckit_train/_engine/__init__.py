"""The epoch loop and validation."""
