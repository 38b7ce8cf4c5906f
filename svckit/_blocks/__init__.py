"""Block-wise reading of logits, in memory or through Dask."""
