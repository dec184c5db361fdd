"""A training's checkpoints: where each was saved, which scores are its own, and what a retry goes on from."""
