"""A user's own code on its way to a pod: which files go, their archive, and the source of a decorated function."""
