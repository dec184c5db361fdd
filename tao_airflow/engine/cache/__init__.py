"""`cache: true`: a job that is unchanged hands on an earlier one's results."""
