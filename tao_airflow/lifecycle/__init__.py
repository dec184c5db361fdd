"""The steps of a job's life, each written once for operators, triggers and the command line."""
