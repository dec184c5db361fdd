"""A job's output: following it into the archive, and reading it."""
