"""A program that asks google-auth or azure-identity for a token, and prints it as JSON.

Like `aws_resolver.py`, it runs with one client's environment and imports nothing of tiercache.
"""

import datetime
import json
import os
import sys
from typing import Any


def _google() -> dict[str, Any]:
    import google.auth
    from google.auth.transport.requests import Request

    credentials: Any
    credentials, project = google.auth.default(scopes=["https://www.googleapis.com/auth/devstorage.read_write"])
    credentials.refresh(Request())
    return {
        "value": credentials.token,
        "expires_at": credentials.expiry and credentials.expiry.replace(tzinfo=datetime.UTC).timestamp(),
        "project": credentials.quota_project_id or project,
    }


def _azure() -> dict[str, Any]:
    from azure.identity import ClientSecretCredential, DefaultAzureCredential

    tenant, client, secret = (
        os.getenv(f"AZURE_STORAGE_{name}") for name in ("TENANT_ID", "CLIENT_ID", "CLIENT_SECRET")
    )
    source: Any
    if tenant and client and secret:
        source = ClientSecretCredential(tenant, client, secret)
    else:  # Azure ML names its compute's managed identity in a variable of its own
        managed = os.getenv("AZURE_CLIENT_ID") or os.getenv("DEFAULT_IDENTITY_CLIENT_ID")
        source = DefaultAzureCredential(managed_identity_client_id=managed)
    token = source.get_token("https://storage.azure.com/.default")
    return {"value": token.token, "expires_at": token.expires_on}


def main() -> None:
    resolve, extra = {"Google": (_google, "gcs"), "Azure": (_azure, "azure")}[json.loads(sys.stdin.readline())["cloud"]]
    answer: dict[str, Any]
    try:
        answer = {"credentials": resolve()}
    except ImportError as error:
        answer = {"error": f"{error}; pip install 'tiercache[{extra}]'", "is_unfit": True}
    except Exception as error:
        answer = {"error": " ".join(str(error).split())[:500]}
    sys.stdout.write(f"\n{json.dumps(answer)}")  # on a line of its own, whatever a library printed


if __name__ == "__main__":
    main()
