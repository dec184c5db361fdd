"""From a trained model to a version in MLflow's registry, and to its alias."""
