"""
A stand-in for Cloud Batch and Cloud Storage, which Google's real client libraries talk to on loopback.

It proves that requests are well formed and that jobs work under the documented rules. It cannot prove
that Google behaves as documented: ``tests/google/test_real_project.py`` is for that.
"""
