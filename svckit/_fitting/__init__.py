"""Method presets, the tuning split and hyperparameter selection."""
