"""Decisions as pure functions: manifests, GPU fit, diagnosis, retries, secret lint."""
