"""The HPC tabs in Airflow's UI. They read XCom values, and never connect to a cluster."""
