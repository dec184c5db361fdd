"""What a job, a record and a verdict are. No I/O."""
