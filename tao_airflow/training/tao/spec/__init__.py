"""Preparing a TAO spec for its pods, and checking it as TAO would."""
