"""What the operators, the command line and the page ask for, made of the engine's steps and the helpers."""
