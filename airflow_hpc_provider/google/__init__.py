"""
Jobs on Google Batch, with their files in Cloud Storage. No Airflow.

Only ``backend``, ``batch``, ``bucket``, ``errors`` and ``status`` need Google's libraries.
"""

NOTICE = (
    "Google shut the Life Sciences API down on 2025-07-08, so this job runs on its successor, Cloud Batch."
)
