"""Sensors for jobs submitted elsewhere."""
