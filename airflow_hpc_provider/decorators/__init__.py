"""TaskFlow decorators that run a Python function as a job."""
