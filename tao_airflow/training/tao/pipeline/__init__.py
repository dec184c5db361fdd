"""The stages of a pipeline, and how a model passes from one to the next."""
