from tao_airflow.cli import main

main(prog_name="tao-airflow")
