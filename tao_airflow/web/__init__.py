"""The page in Airflow and its JSON API. Airflow finds it through the entry point `airflow.plugins`."""
