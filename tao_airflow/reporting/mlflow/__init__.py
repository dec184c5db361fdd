"""Jobs and sweeps as MLflow runs, and their models in its registry."""
