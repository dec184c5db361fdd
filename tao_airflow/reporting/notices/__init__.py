"""Tells people of what needs them, through a webhook."""
