"""Measurements beside the peers, on a real SLURM. Run them with ``make bench``."""
