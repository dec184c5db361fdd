"""What is told about jobs and clusters: to people, and to MLflow."""
