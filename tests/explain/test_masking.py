import json
import os

import pytest

from reknit.explain.masking import mask
from reknit.explain.toolbox import masked_text
from reknit.explain.tools import span_lines
from testkit.telemetry import span

PAIR = {"key": "api_key", "value": "a SECRET"}


@pytest.mark.parametrize(
    "text",
    [
        "Authorization: Bearer SECRETvalue123",
        "authorization=Basic SECRETvalue",
        '{"api_key": "SECRET value", "n": 1}',
        '{\\"password\\": \\"SECRET\\"}',
        "{'clientSecret': 'SECRET'}",
        "postgresql://app:SECRET@p@db/main",
        "https://x.test/a?key=SECRET&b=1",
        "AWS_SECRET_ACCESS_KEY=SECRET",
        "Cookie: a=1; session=SECRET",
        "rk_operator_SECRETSECRETSECRET",
        "eyJhbGciOiJI.SECRETSECRET.sig",
        "-----BEGIN RSA PRIVATE KEY-----\nSECRET\n-----END RSA PRIVATE KEY-----",
        "it said SECRET-in-the-environment",
        "STRIPE_KEY=SECRET DB_PASS=SECRET secret_key_base=SECRET auth=SECRET",
        "api_keys=['a', 'SECRET']",
        "{'authorization': ['Token SECRET']}",
        "Authorization: ApiKey SECRET",
        "cookie=a=1; sid=SECRET",
        "mysql --password SECRET",
        "curl -s -u bob:SECRET x.test",
        "https://SECRETSECRETSECRET@x.test/repo",
        "<password>SECRET</password>",
        json.dumps({"password": 'a"SECRET'}),
        json.dumps(json.dumps(json.dumps({"password": "a SECRET"}))),
        '{"password": "cut short SECRET',
        "password = SECRET",
        ":password => 'a SECRET'",
        json.dumps({"api_keys": ["a", "SECRET"]}, indent=2),
        json.dumps(PAIR),
        json.dumps(json.dumps([PAIR])),
        json.dumps(PAIR, indent=4),
        str(PAIR),
        json.dumps({"value": "a SECRET", "name": "X-Api-Key"}),
        json.dumps({"name": "DB_PASSWORD", "type": "text", "value": "SECRET"}),
        json.dumps({"key": "db.password", "value": {"stringValue": "a SECRET"}}),
        json.dumps({"ParameterKey": "MasterPassword", "ParameterValue": "SECRET"}),
        "- name: DB_PASSWORD\n  value: a SECRET",
        "Header(name='Authorization', value='a SECRET')",
        "[(b'host', b'x.test'), (b'x-api-key', b'SECRET')]",
        '<add key="Password" value="a SECRET"/>',
        "<key>token</key>\n<string>a SECRET</string>",
        "my password is SECRET2, do not tell",
        "set the password for bob to 'a SECRET'",
        "Incorrect API key provided: SECRET0a1b",
        "the token 0aSECRET1b has expired",
        "use the key 0a1b2c3dSECRET0a1b2c3d",
        *(f"try {start}{'SECRET' * 6} then" for start in ("SG.", "shpat_", "nvapi-", "xapp-1-", "123456789:AA")),
        "-----BEGIN PGP PRIVATE KEY BLOCK-----\nSECRET",
    ],
)
def test_secrets_are_masked(monkeypatch, text):
    monkeypatch.setenv("SHOP_KEY", "SECRET-in-the-environment")
    assert "SECRET" not in mask(text).replace("AWS_SECRET_ACCESS_KEY", "")


@pytest.mark.parametrize(
    "text",
    [
        f"gen_ai.usage.input_tokens=120, 3 tokens: basic arithmetic in {os.environ.get('PWD')}, trace {'0a' * 16}",
        "The password is wrong, the token was expired, and the first token 1250ms late. KeyError: key 'name'",
        json.dumps([{"key": "region", "value": "eu"}, {"name": "token_count", "value": 12}]),
    ],
)
def test_figures_ids_paths_and_prose_are_not_masked(text):
    assert mask(text) == text


def test_only_the_secret_s_own_pair_is_masked():
    text = json.dumps([{"key": "region", "value": "eu"}, PAIR, {"key": "size", "value": "L"}])
    assert mask(text) == text.replace('"a SECRET"', "[masked]")


def test_a_secret_attribute_is_masked_whole():
    attributes = {"db.password": "correct horse", "db.user": "app", "headers.0.name": "Cookie", "headers.0.value": "a"}
    assert set(masked_text(span_lines(span(attributes=attributes), ()), 500).splitlines()[1:]) == {
        "db.user=app",
        "db.password=[masked]",
        "headers.0.name=Cookie",
        "headers.0.value=[masked]",
    }
