"""Deleting old jobs and their results, and nothing that is still needed."""
