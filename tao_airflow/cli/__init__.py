"""The `tao-airflow` command."""
