"""bsub: reading a request, and refusing what each dialect refuses."""

import re
import shlex

from .jobs import HOST_SLOTS, HOSTS, Job, Submission

SWITCHES = ["H", "x", "r", "N", "B"]
VALUED = ["Jd", "J", "q", "n", "W", "M", "R", "o", "e", "i", "P", "m", "w", "u", "a", "c", "E", "sp"]
IBM_SWITCHES = ["rn"]
IBM_VALUED = ["oo", "eo", "env", "gpu", "cwd", "app", "We", "g", "G"]
QUEUE_MINUTES = {"normal": None, "short": 10, "long": None, "closed": None}
UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


class Refusal(Exception):
    """Its text goes to standard error, and the command exits with 255."""


def refuse(reason):
    raise Refusal(f"{reason}. Job not submitted.")


def parse(words, ibm):
    """Options, and the words after them. A flag matches by its beginning, as volclava's does."""
    options, words = {}, list(words)
    while words and words[0].startswith("-"):
        word = words.pop(0)[1:]
        valued = IBM_VALUED + VALUED if ibm else VALUED
        if word in SWITCHES or (ibm and word in IBM_SWITCHES):
            options[f"-{word}"] = ""
            continue
        if not (flag := next((flag for flag in valued if word.startswith(flag)), None)):
            raise Refusal(f"bsub: illegal option -- {word}\nUsage: bsub [-h] [-V] [-x] [-H] [-r] [-N] [-B]")
        value = word[len(flag) :] or words.pop(0)
        if flag == "R" and "-R" in options:
            if not ibm:
                refuse("Invalid syntax; the -R option was used more than once.\n")
            value = f"{options['-R']} {value}"
        options[f"-{flag}"] = value
    return options, words


def read_size(text, unit, ibm, complaint):
    size = re.fullmatch(r"(\d+(?:\.\d+)?)(?:([KMGT])B?)?", text)
    if not size or (size[2] and not ibm):
        refuse(complaint)
    return float(size[1]) * UNITS[size[2] or unit[0]]


def read_array(name, settings):
    """The name, the indices and how many may run at once."""
    array = re.fullmatch(r"([\w.-]+)\[((?:\d+(?:-\d+(?::\d+)?)?,?)+)\](?:%(\d+))?", name)
    indices = []
    for first, last, step in re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", array[2] if array else ""):
        indices += range(int(first), int(last or first) + 1, int(step or 1))
    if indices and min(indices) >= 1 and max(indices) <= settings["max_array_size"]:
        return array[1], indices, min(int(array[3] or 8), 8)
    if "[" in name and settings["ibm"]:
        refuse("Job array index too large" if indices and min(indices) else "Bad job name")
    return name, [0], 1


def read_requirement(text, slots, settings):
    """The slots on each host, and why the job must wait, if it must."""
    sections = re.findall(r"(\w+)\[([^\]]*)\]", text)
    if len(dict(sections)) < len(sections):
        refuse(f'Error near "{sections[-1][0]}" : duplicate section')
    span, usage = dict(sections).get("span", ""), dict(sections).get("rusage", "")
    complaint = "Error in rusage section" if settings["ibm"] else "Bad resource requirement syntax"
    if not settings["ibm"] and ("," in usage or "block" in span):
        refuse(complaint)
    amounts = dict(re.findall(r"(mem|tmp)=([^:,|]*)", usage))
    sizes = [
        read_size(text, settings["unit"] or "MB", settings["ibm"], complaint) for text in amounts.values()
    ]
    per_host = int(span[6:]) if span.startswith("ptile=") else HOST_SLOTS
    if slots > per_host * (1 if span == "hosts=1" else len(HOSTS)) or max(sizes, default=0) > UNITS["T"]:
        return per_host, "Job's resource requirements not satisfied: 2 hosts;"
    return per_host, None


def submit(queue, arguments, script, directory, env):
    settings, ibm = queue.settings, queue.settings["ibm"]
    lines = re.findall(r"^\s*#\s*BSUB\s*(-.*)", script, re.MULTILINE)
    options, command = parse(arguments, ibm)
    if command:
        script = " ".join(command)
    else:
        words = [word for line in lines for word in shlex.split(line, comments=True)]
        options = parse(words, ibm)[0] | options
    if not re.search(r"^\s*[^#\s]", script, re.MULTILINE):
        refuse("No command is specified")

    queue_name = options.get("-q", "normal")
    if queue_name not in QUEUE_MINUTES:
        refuse(f"{queue_name}: No such queue")
    if queue_name == "closed":
        refuse("closed: Queue has been closed")
    if options.get("-m", HOSTS[0]) not in HOSTS:
        refuse(f"{options['-m']}: Bad host name, host group name or cluster name")
    if not re.fullmatch(r"[1-9]\d*(,\d+)?", options.get("-n", "1")):
        refuse("Bad argument for option -n")
    if (slots := int(options.get("-n", "1").partition(",")[0])) > HOST_SLOTS * len(HOSTS):
        refuse("Too many processors requested")
    minutes = QUEUE_MINUTES[queue_name]
    if "-W" in options:
        if not (clock := re.fullmatch(r"(?:(\d+):)?(\d+)", options["-W"])):
            refuse(f"{options['-W']}: Bad RUNLIMIT specification")
        minutes = int(clock[1] or 0) * 60 + int(clock[2])
        if minutes > (QUEUE_MINUTES[queue_name] or minutes):
            refuse("RUNLIMIT: Cannot exceed queue's hard limit(s)")
    memory_limit = None
    if "-M" in options:
        complaint = f"{options['-M']}: MEMLIMT value should be a positive integer"
        memory_limit = read_size(options["-M"], settings["unit"] or ("KB" if ibm else "MB"), ibm, complaint)
    per_host, wait_reason = read_requirement(options.get("-R", ""), slots, settings)
    name, indices, at_once = read_array(options.get("-J", script.strip().replace("\n", ";")), settings)
    if queue.pending() + len(indices) > settings["max_pending"]:
        refuse("System: Pending job threshold reached")

    queue.last_id += 1
    if "-w" in options:
        wait_reason = "Dependency condition invalid or never satisfied: 1 host;"
    submission = Submission(
        *(queue.last_id, options, script, directory, env, name, queue_name),
        *(slots, per_host, at_once, minutes, memory_limit, wait_reason),
    )
    queue.add([Job(submission, index, "PSUSP" if "-H" in options else "PEND") for index in indices])
    where = "queue" if "-q" in options else "default queue"
    return "" if "BSUB_QUIET" in env else f"Job <{submission.id}> is submitted to {where} <{queue_name}>.\n"
