import json
import subprocess

import pytest

from airflow_hpc_provider.jobs.secrets import mask, secrets_of_env


@pytest.mark.parametrize(
    "secret", ["s3cr3t'pass word", "Xy'9$kkLLmm", 'back\\slash"quote', "two w*rds", "p$ssw0rd!x&y"]
)
@pytest.mark.parametrize("word", ['"$PASSWORD"', "$PASSWORD"])
def test_a_secret_is_masked_as_bash_and_json_quote_it(secret, word):
    traced = subprocess.run(
        ["bash", "-fxc", f": {word}"], env={"PASSWORD": secret}, capture_output=True, text=True
    )

    shown = mask(traced.stderr + json.dumps(secret), secrets_of_env({"PASSWORD": secret}))

    assert shown.replace("'", "").split() == ["+", ":", "[secure]", '"[secure]"']


@pytest.mark.parametrize(
    ("url", "secret"),
    [
        ("postgres://me:Pw%40rd%2F12345@db:5432/x", "Pw%40rd%2F12345"),
        ("postgres://me:pa/ss1234@db/x", "pa/ss1234"),
        ("jdbc:postgresql://db/x?user=me&password=hunter22&ssl=true", "hunter22"),
        ("host=db password=hunter22 port=5432", "hunter22"),
        ("https://ghp_abcdef123456@example.org/x", "ghp_abcdef123456"),
        ("https://example.org/x?access_token=abcdef", "abcdef"),
        ("https://example.org:8080/a@b?page=first", None),
        ("ssh://someone@example.org", None),
    ],
)
def test_the_password_in_a_url_is_a_secret_whatever_its_variable_is_called(url, secret):
    assert secrets_of_env({"DATABASE": url}) == {secret} - {None}
