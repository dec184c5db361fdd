"""What a sweep tries next, which trial it stops, and when it ends. The supervisor runs it."""
