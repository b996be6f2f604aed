"""Operators that run a job and wait for it."""
