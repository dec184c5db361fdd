"""The ordered gate: which waiting jobs may take GPUs now, and the reservations that keep two from taking the same."""
