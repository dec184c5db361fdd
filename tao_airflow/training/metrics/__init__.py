"""What a training reports: from its lines to points, their history, and what is read from that."""
