"""A job's data: where inputs come from, and whose results a folder holds. Pure."""
