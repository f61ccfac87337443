"""Whose identity a client of the daemon's own user reads with."""

import pytest

from tiercache._base.identity import Identity

SERVICE_ACCOUNT = {"AWS_WEB_IDENTITY_TOKEN_FILE": "/token", "AWS_ROLE_ARN": "role"}


@pytest.mark.parametrize(
    ("client", "daemon", "yields"),
    [
        ({}, SERVICE_ACCOUNT, True),
        ({"AWS_OFI_NCCL_VERSION": "1.9", "AWS_BATCH_JOB_ID": "7", "AWS_REGION": "eu-west-1"}, SERVICE_ACCOUNT, True),
        ({"AZURE_HTTP_USER_AGENT": "x", "CLOUDSDK_PYTHON": "x", "AWS_PROFILE": ""}, SERVICE_ACCOUNT, True),
        ({"AWS_PROFILE": "mine"}, SERVICE_ACCOUNT, False),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:9000"}, SERVICE_ACCOUNT, False),
        ({"AWS_CONTAINER_CREDENTIALS_FULL_URI": "http://127.0.0.1/"}, SERVICE_ACCOUNT, False),
        ({"MSI_ENDPOINT": "http://127.0.0.1/"}, SERVICE_ACCOUNT, False),
        ({}, {"AWS_REGION": "us-gov-west-1"}, True),
        ({"AWS_REGION": "eu-west-1"}, {}, False),
        ({}, {}, False),
    ],
)
def test_only_a_choice_of_credentials_or_an_endpoint_replaces_the_daemons(client, daemon, yields):
    assert Identity(client).yields_to(Identity(daemon)) == yields
