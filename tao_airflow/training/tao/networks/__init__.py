"""The generated facts of each network, by TAO version."""
