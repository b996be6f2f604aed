import json
import subprocess

import pytest

from airflow_hpc_provider.jobs.secrets import mask, secrets_of_env


@pytest.mark.parametrize("secret", ["s3cr3t'pass word", "Xy'9$kkLLmm", 'back\\slash"quote', "two w*rds"])
@pytest.mark.parametrize("word", ['"$PASSWORD"', "$PASSWORD"])
def test_a_secret_is_masked_as_bash_and_json_quote_it(secret, word):
    traced = subprocess.run(
        ["bash", "-fxc", f": {word}"], env={"PASSWORD": secret}, capture_output=True, text=True
    )

    shown = mask(traced.stderr + json.dumps(secret), secrets_of_env({"PASSWORD": secret}))

    assert shown.replace("'", "").split() == ["+", ":", "[secure]", '"[secure]"']


def test_the_password_in_a_url_is_a_secret_whatever_its_variable_is_called():
    env = {"DATABASE": "postgres://me:Pw%40rd%2F12345@db:5432/x", "PAGE": "https://example.org:8080/a@b"}

    assert secrets_of_env(env) == {"Pw%40rd%2F12345"}
