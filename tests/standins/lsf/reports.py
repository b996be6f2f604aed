"""What bjobs and bhist print."""

import os
import re
import time

from .bsub import Refusal
from .jobs import TERM_TEXTS

USER = os.environ["USER"]
RULE = "-" * 78 + "\n"


def _reason(job):
    # Whether IBM's LSF would name the requeue here is not known, so this takes the worse case.
    if job.status == "DONE" and job.term == "REQUEUE_OWNER":
        return None
    return f"TERM_{job.term}: {TERM_TEXTS[job.term]}" if job.term and job.ended else None


def _wait_reason(job):
    if job.status == "PSUSP":
        return "The job was suspended by the user while pending: 1 host;"
    return (
        job.submission.wait_reason or "New job is waiting for scheduling;" if job.status == "PEND" else None
    )


def _minute(moment):
    return moment and time.strftime("%b %e %H:%M", time.gmtime(moment))


def _submitted(job):
    return min([job.submission.time, *(moment for moment, _ in job.events)])


def _fields(job):
    return {
        "jobid": job.submission.id,
        "stat": job.status,
        "user": USER,
        "queue": job.submission.queue,
        "exec_host": ":".join(job.hosts),
        "exit_code": job.exit_code,
        "exit_reason": _reason(job),
        "pend_reason": _wait_reason(job),
        "submit_time": _minute(_submitted(job)),
        "start_time": _minute(job.start),
        "finish_time": job.end and f"{_minute(job.end)} L",
        "max_mem": job.max_memory and f"{job.max_memory >> 20} Mbytes",
        "job_name": job.name,
        "job_description": job.submission.options.get("-Jd"),
    }


def columns(jobs, specification, header):
    names, _, delimiter = specification.partition(" delimiter=")
    rows = [[name.upper() for name in names.split()]] if header and jobs else []
    try:
        rows += [[str(_fields(job)[name] or "-") for name in names.split()] for job in jobs]
    except KeyError as name:
        raise Refusal(f"{name} in the format string is not a valid field name.") from None
    return "".join((delimiter[1:2] or " ").join(row) + "\n" for row in rows)


def table(jobs):
    header = "JOBID   USER    STAT  QUEUE      FROM_HOST   EXEC_HOST   JOB_NAME   SUBMIT_TIME\n"
    row = "{jobid:<7} {user:<7} {stat:<5} {queue:<10} login       {hosts:<11} {job_name:<10} {submit_time}\n"
    rows = [row.format(**_fields(job), hosts=":".join(job.hosts) or "   -") for job in jobs]
    return header + "".join(rows) if rows else ""


def _header(job, facts=""):
    asked = job.submission
    name = f" Job Name <{job.name}>," if "-J" in asked.options else ""
    command = asked.script.strip().replace("\n", ";")
    description = f", Job Description <{asked.options['-Jd']}>" if "-Jd" in asked.options else ""
    owner = f"User <{USER}>, Project <{asked.options.get('-P', 'default')}>"
    return f"\nJob <{job.label}>,{name} {owner},{facts} Command <{command}>{description}\n"


def _event(moment, text, end=";"):
    return f"{time.strftime('%a %b %e %H:%M:%S', time.gmtime(moment))}: {text}{end}\n"


def _limits(job):
    asked = job.submission
    return (f"\n RUNLIMIT{' ' * 16}\n {asked.minutes:.1f} min\n" if asked.minutes else "") + (
        f"\n MEMLIMIT\n {asked.memory_limit / 1024:6.0f} K\n" if asked.memory_limit else ""
    )


def details(job, ibm):
    text = _header(job, f" Status <{job.status}>, Queue <{job.submission.queue}>,")
    text += _event(_submitted(job), f"Submitted from host <login>, CWD <{job.submission.directory}>")
    if job.hosts:
        hosts = " ".join(f"<{host}>" for host in job.hosts)
        started = f"[{job.index}] started" if job.index else "Started"
        text += _event(job.start, f"{started} {len(job.hosts)} Task(s) on Host(s) {hosts}")
    if job.ended:
        text += _event(*job.events[-1], ".")
        if ibm and _reason(job):
            text += _event(job.end, f"Completed <exit>; {_reason(job)}", ".")
    if reason := _wait_reason(job):
        text += f" PENDING REASONS:\n {reason}\n"
    text += _limits(job)
    if job.max_memory:
        text += f"\n MEMORY USAGE:\n MAX MEM: {job.max_memory >> 20} Mbytes;  AVG MEM: 1 Mbytes\n"
    return text + "\n SCHEDULING PARAMETERS:\n           r15s   r1m  r15m   ut      pg    io\n"


def history(job, ibm):
    text = _header(job)
    text += _event(_submitted(job), f"Submitted from host <login>, to Queue <{job.submission.queue}>")
    text += _limits(job) + "".join(_event(*event) for event in job.events)
    if ibm and _reason(job):
        text += _event(job.end, f"Completed <exit>; {_reason(job)}")
    return wrap(text) + f"\nSummary of time in seconds spent in various states by  {time.asctime()}\n"


def timeline(signals):
    return wrap("".join(_event(moment, f"Job <{job_id}>, s{event[1:]}") for moment, job_id, event in signals))


def wrap(text):
    """At 79 columns, wherever that falls."""

    def fold(line):
        return f"\n{' ' * 21}".join([line[0][:79], *re.findall(".{1,58}", line[0][79:])])

    return re.sub(".{80,}", fold, text)
