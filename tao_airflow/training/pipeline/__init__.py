"""Pipelines of TAO's actions and of any commands: their stages, and the files that those hand on."""
