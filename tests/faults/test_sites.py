"""What real accounts and clusters have set up, on the real SLURM."""

import json
import os

import pytest

from airflow_hpc_provider.exceptions import SubmitRejected
from tests.faults.case import AWAIT_RELEASE, COUNT_RUN
from tests.labs.base import require
from tests.labs.sshd import SshLab

VARIABLES = {
    "SQUEUE_FORMAT": "%j",
    "SQUEUE_PARTITION": "urgent",
    "SQUEUE_USERS": "root",
    "SQUEUE_STATES": "CD",
    "SACCT_FORMAT": "JobName",
    "SCANCEL_PARTITION": "urgent",
    "SBATCH_WAIT": "1",
    "SBATCH_ARRAY_INX": "0-3",
    "SBATCH_TIMELIMIT": "22",
    "SBATCH_JOB_NAME": "mine",
    "SLURM_TIME_FORMAT": "relative",
    "TZ": "Pacific/Kiritimati",
}
PROFILES = {
    "bash": (".profile", "export {}={}"),
    "zsh": (".zprofile", "export {}={}"),
    "tcsh": (".login", "setenv {} {}"),
}
WRAPPER = '#!/bin/bash\necho "${0##*/}" >>~/used; exec "/usr/bin/${0##*/}" "$@"\n'


@pytest.mark.parametrize("shell", PROFILES)
def test_a_noisy_profile_full_of_slurm_variables(case, shell):
    node = case.enter_context(SshLab(env={"SLURM_CONF": case.lab.env["SLURM_CONF"]}, shell=f"/bin/{shell}"))
    case.lab.run("sacctmgr", "--immediate", "add", "user", node.user, "Account=lab")
    trial = "sbatch --test-only --wrap=true 2>&1"
    profile, assignment = PROFILES[shell]
    banner = "echo 'Welcome, user 4711'; echo 12345; sh -c 'echo 99 percent of quota >&2'\n"
    settings = {**VARIABLES, "PATH": f"{node.home}/site-bin:/usr/bin:/bin"}
    (node.home / ".profile").write_text("")
    (node.home / profile).write_text(banner + "".join(f"{assignment.format(*s)}\n" for s in settings.items()))
    (node.home / {"bash": ".bashrc", "zsh": ".zshenv", "tcsh": ".cshrc"}[shell]).write_text(banner)
    node.run("mkdir site-bin; cat >site-bin/sbatch; chmod +x site-bin/sbatch", input=WRAPPER)
    case.use(json.loads(node.connection(scheduler="slurm", poll_interval=1, file_delay=1)))

    job = case.job()
    job.arguments["script"] = f"#!/bin/bash\n#SBATCH -t 11 -p parked\n{COUNT_RUN}"
    job.wait_until(lambda: "Invalid account" not in node.run(trial, check=False), "the new user")
    job.launch().watch()
    job.wait_for_log("is pending")
    assert case.lab.run("squeue", "-h", "-j", job.job_id, "-o", "%l %K").split() == ["11:00", "N/A"]
    job.cancel()
    assert job.state() == "cancelled"
    assert job.job_id not in case.site.live_jobs()

    failing = case.job("exit 3").launch()
    assert (failing.outcome().verdict[::2], failing.runs) == (("failed", 3), 1)
    [ending] = failing.ended.endings.values()
    assert abs(ending.end_time - os.stat(failing.manifest.folder.journal(0)).st_mtime) < 1800
    assert (node.home / "used").read_text().split() == ["sbatch", "sbatch"]


@pytest.mark.parametrize("zone", ["Pacific/Kiritimati", "Pacific/Pago_Pago"])
def test_a_job_is_found_in_accounting_from_any_time_zone(case, zone):
    case.shim("squeue", "exit 0")
    case.extras["setup"] += f"; export TZ={zone}"
    job = case.job("exit 3").launch()
    by_name = ("sacct", "-nX", f"--name={job.manifest.name}", "-S", "now-1day")
    job.wait_until(lambda: "FAILED" in case.lab.run(*by_name), "accounting")
    case.site.write(job.manifest.folder.attempt(0), f"0 0 1 {job.manifest.created}\n\nexit 124\n")
    assert (job.outcome().verdict[::2], job.job_ids()) == (("failed", 3), {job.job_id})


@pytest.mark.parametrize("language", ["en", "de"])
def test_a_missing_sbatch_is_named_in_any_language(case, language):
    case.lab.ssh.run(f"cd {case.folder}/bin; ln -s /usr/bin/{{bash,cat,timeout,rm}} .")
    case.extras["setup"] = f"export PATH={case.folder}/bin LC_ALL=C.UTF-8 LANGUAGE={language}"
    with pytest.raises(SubmitRejected, match=r"(?s)sbatch.*not found on the login shell's PATH.*setup"):
        case.job().launch()


def test_a_locale_with_a_decimal_comma(case):
    require("localedef")
    if not os.path.exists("/usr/share/i18n/locales/de_DE"):
        pytest.skip("needs Debian's package locales")
    case.lab.run("localedef", "-i", "de_DE", "-f", "ISO-8859-1", case.folder / "de_DE")
    case.extras["setup"] = f"export LOCPATH={case.folder} LC_ALL=de_DE"
    job = case.job('printf "%.1f für\\n" 1; exit 3', job_name="größer").launch()
    assert (job.outcome().verdict[::2], job.runs) == (("failed", 3), 1)
    assert "[stdout] 1,0 für" in job.log


def test_modules_are_loaded_from_the_login_and_a_failure_is_told(case):
    case.extras["setup"] = "module() { [[ $2 == gcc ]] && export LOADEDMODULES=gcc; }; export -f module"
    good, bad = case.job("[[ $LOADEDMODULES == gcc ]]", modules=["gcc"]), case.job(modules=["no-such-module"])
    good.launch()
    assert (bad.launch().state(), bad.runs) == ("failed", 0)
    assert "module" in bad.ended.verdict.reason
    good.assert_ran_once()


@pytest.mark.parametrize("answer", ["clear", "unclear"])
def test_every_command_names_the_other_cluster(case, answer):
    """The shims play a login node whose own cluster knows nothing of the job."""
    cluster = case.lab.cluster
    for name in ("squeue", "sacct", "scancel"):
        case.shim(name, f'[[ " $* " == *" --clusters={cluster} "* ]] && exec /usr/bin/{name} "$@"; exit 0')
    if answer == "unclear":
        case.shim("sbatch", '/usr/bin/sbatch "$@" >/dev/null; exit 124')
    job = case.job(AWAIT_RELEASE, options=f"-M {cluster}").launch().wait_for_runs()
    job.watch()
    job.cancel()
    assert (job.state(), job.job_ids()) == ("cancelled", {job.ended.job_id})
    assert not job.live_jobs()
