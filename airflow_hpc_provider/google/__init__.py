"""Jobs on Google Batch, with their files in Cloud Storage. No Airflow."""

NOTICE = (
    "Google shut the Life Sciences API down on 2025-07-08, so this job runs on its successor, Cloud Batch."
)
