"""A small trainer with the command line and the outputs of TAO. It is a workload for the demo and the tests."""
