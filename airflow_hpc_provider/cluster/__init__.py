"""Batch schedulers reached through a shell."""
