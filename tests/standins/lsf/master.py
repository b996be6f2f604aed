"""The daemon, which carries out every command: ``python3 -m lsf.master DIALECT``."""

import asyncio
import fnmatch
import json
import marshal
import math
import os
import signal
import sys
import time
from pathlib import Path

from . import bsub, reports
from .bsub import Refusal
from .jobs import Queue

FOLDER = Path(os.environ["LSF_ENVDIR"])
IBM = sys.argv[1] == "lsf"
SETTINGS = {
    "ibm": IBM,
    "unit": "MB",
    "max_array_size": 1000,
    "max_pending": 10**6,
    "seconds_per_minute": 60,
    "terminate_interval": 10,
    "requeue_seconds": 0.5,
    # "down": no connection. "stalled": a request is carried out, but its reply never arrives.
    "outage": None,
}
queue = Queue(FOLDER, SETTINGS)
calls, array_signals = [], []


def split(arguments, switches, valued):
    options, words = {}, list(arguments)
    while words and words[0].startswith("-"):
        flag = words.pop(0)
        if flag not in switches + valued:
            raise Refusal(f"invalid option -- '{flag[1]}'\nUsage: [-h] [-V] [-w |-l |-UF] [-a]")
        options[flag] = words.pop(0) if flag in valued else ""
    return options, words


def select(jobs, options, ids):
    if options.get("-q", "normal") not in bsub.QUEUE_MINUTES:
        raise Refusal(f"{options['-q']}: No such queue")
    return [
        job
        for job in jobs
        if (not ids or job.label in ids or str(job.submission.id) in ids)
        and fnmatch.fnmatchcase(job.submission.name, options.get("-J", "*"))
        and options.get("-q", job.submission.queue) == job.submission.queue
        and options.get("-u", "all") in ("all", reports.USER)
    ]


def remembered():
    return [job for job in queue.jobs if not job.forgotten]


def bjobs(arguments):
    options, ids = split(arguments, ["-a", "-w", "-l", "-UF", *["-noheader"] * IBM], ["-o", "-J", "-q", "-u"])
    jobs = [job for job in select(remembered(), options, set(ids)) if ids or "-a" in options or not job.ended]
    if "-o" in options:
        if not IBM and "exit_code" in options["-o"]:
            return "", "<EXIT_CODE> in the format string is not a valid field name.\n", 99
        text = reports.columns(jobs, options["-o"], "-noheader" not in options)
    elif "-UF" in options or "-l" in options:
        text = reports.RULE.join(reports.details(job, IBM) for job in jobs)
        text = text if "-UF" in options else reports.wrap(text)
    else:
        text = reports.table(jobs)
    listed = {name for job in jobs for name in (job.label, str(job.submission.id))}
    missing = [name for name in ids if name not in listed]
    if not jobs and not ids:
        none = f"Job <{options['-J']}> is not found" if "-J" in options else "No job found"
        return "", f"{none}\n", 0 if IBM else 254
    failed = missing and not (IBM and len(ids) == 1)
    return text, "".join(f"Job <{name}> is not found\n" for name in missing), 255 if failed else 0


def bhist(arguments):
    options, ids = split(arguments, ["-a", "-d", "-l", "-t"], ["-n", "-J", "-q", "-u", "-C", "-T"])
    if "-t" in options:
        return reports.timeline(array_signals), "", 0
    jobs = select(queue.jobs, options, set(ids))
    jobs = [job for job in jobs if ids or "-a" in options or job.ended == ("-d" in options)]
    if not jobs:
        return "No matching job found\n", "", 255
    return reports.RULE.join(reports.history(job, IBM) for job in jobs), "", 0


def act_on(ids, verb, action):
    stdout = stderr = ""
    for name in ids:
        jobs = select(remembered(), {}, set() if name == "0" else {name})
        live = [job for job in jobs if not job.ended]
        for job in live:
            action(job, len(jobs) > 1)
        if not live:
            stderr += f"Job <{name}>: {'Job has already finished' if jobs else 'No matching job found'}\n"
        elif len(jobs) > 1 and not IBM:
            stderr += f"Job <{name}>: Operation is in progress\n"
        else:
            stdout += f"Job <{name}> is being {verb}\n"
    queue.dispatch()
    return stdout, stderr, 255 if stderr else 0


def ending(request, term):
    def end(job, whole_array):
        event = f"Signal <{request}> requested by user or administrator <{reports.USER}>"
        if whole_array and not IBM:
            array_signals.append((time.time(), job.submission.id, event))
        else:
            job.log(event)
        queue.kill(job, term)

    return end


def stop(job, _):
    job.status = "USUSP" if job.hosts else "PSUSP"
    job.signal(signal.SIGSTOP)


def resume(job, _):
    job.status = "RUN" if job.hosts else "PEND"
    job.signal(signal.SIGCONT)


def bparams(arguments):
    split(arguments, ["-l", *["-a"] * IBM], [])
    values = {"MAX_JOB_ARRAY_SIZE": SETTINGS["max_array_size"], "RESOURCE_RESERVE_PER_TASK": "N"}
    values["MBD_SLEEP_TIME"] = f"{math.ceil(SETTINGS['requeue_seconds'])} (seconds)"
    return "".join(f"    {name} = {value}\n" for name, value in values.items() if arguments), "", 0


def lsid(_):
    product = (
        "IBM Spectrum LSF Standard 10.1.0.14, Apr 20 2023" if IBM else "volclava project 2.2, Jan  2 2027"
    )
    return f"{product}\n\nMy cluster name is lab\nMy master name is login\n", "", 0


def lsadmin(arguments):
    if not IBM or arguments != ["showconf", "lim"]:
        raise Refusal(f"Invalid command <{arguments[0]}> ")
    lines = (FOLDER / "lsf.conf").read_text().replace("=", " = ").splitlines(keepends=True)
    return "LIM configuration at Thu Apr 20 10:00:00 2023\n" + "".join(f"\t{line}" for line in lines), "", 0


def control(arguments):
    """Not an LSF command: the tests' hold on the master."""
    action, *values = json.loads(arguments[0])
    result = None
    if action == "set":
        result = {name: SETTINGS[name] for name in values[0]}
        SETTINGS.update(values[0])
    elif action == "calls":
        result = calls
    elif action == "jobs":
        result = [[str(job.submission.id), job.status] for job in queue.jobs]
    elif action == "forget":
        for job in select(queue.jobs, {}, {values[0]}):
            job.forgotten = True
    return json.dumps(result), "", 0


COMMANDS = {
    "bjobs": bjobs,
    "bhist": bhist,
    "bkill": lambda ids: act_on(ids, "terminated", ending("KILL", "OWNER")),
    "brequeue": lambda ids: act_on(ids, "requeued", ending("REQUEUE_PEND", "REQUEUE_OWNER")),
    "bstop": lambda ids: act_on(ids, "stopped", stop),
    "bresume": lambda ids: act_on(ids, "resumed", resume),
    "bparams": bparams,
    "lsid": lsid,
    "lsadmin": lsadmin,
    "control": control,
}


async def answer(command, arguments, script, directory, env):
    needs_master = command.startswith("b") and command != "bhist"
    ending = ". Job not submitted.\n" if command == "bsub" else "\n"
    if command != "control":
        calls.append([command, *arguments])
    while needs_master and SETTINGS["outage"] == "down":
        if "LSB_NTRIES" in env:
            return "", f"Connection refused by server{ending}", 255
        await asyncio.sleep(0.1)
    try:
        if command == "bsub":
            reply = bsub.submit(queue, arguments, os.fsdecode(script), directory, env), "", 0
        else:
            reply = COMMANDS[command](arguments)
    except Refusal as refusal:
        reply = "", f"{refusal}\n", 255
    if needs_master and SETTINGS["outage"] == "stalled":
        return "", f"Failed in an LSF library call: Communication time out{ending}", 255
    return reply


async def serve_call(reader, writer):
    try:
        writer.write(marshal.dumps(await answer(*marshal.loads(await reader.read()))))
        await writer.drain()
    finally:
        writer.close()


async def main():
    server = await asyncio.start_unix_server(serve_call, FOLDER / "socket", backlog=1000)
    print("ready", flush=True)
    await server.serve_forever()


asyncio.run(main())
