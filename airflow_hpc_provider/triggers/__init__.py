"""Triggers that wait for a job."""
