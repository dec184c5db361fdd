"""What a task does on a worker. It is imported when a task runs, and not when a DAG is parsed."""
