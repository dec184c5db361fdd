"""What the waiting steps run in Airflow's triggerer."""
