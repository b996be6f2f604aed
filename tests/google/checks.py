import json

from tests.standins.google import rules


def check_job(job, region, job_id="job"):
    """Raises unless the real protos take this JSON and it keeps the documented rules."""
    from google.cloud import batch_v1

    request = batch_v1.CreateJobRequest(
        parent=f"projects/p/locations/{region}", job_id=job_id, job=batch_v1.Job.from_json(json.dumps(job))
    )
    rules.check_request(batch_v1.CreateJobRequest.pb(request))
