"""What a job's GPUs do: samples, their history, and what is found in it."""
