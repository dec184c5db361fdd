"""Everything that can be known to stop a job, before it has a record."""
