"""The registry of stores: which class serves each scheme, and which environment variables it reads.

It imports no store, since every client needs the variables, and only an engine needs the classes.
"""

import os
import re
from typing import NamedTuple


class StoreKind(NamedTuple):
    schemes: tuple[str, ...]
    """The usual spelling comes first."""
    origin: str
    """Its `Origin`, as `module:Class` in `tiercache._origins`."""
    prefixes: tuple[str, ...] = ()
    """Variables that start so are part of a client's identity, and never reach the daemon's own environment."""
    choosing: str = ""
    """A pattern for those that choose credentials or an endpoint. Images and schedulers set many others."""
    of_guests: tuple[str, ...] = ()
    """Those that a daemon may take from another user: addresses and ready keys, but never a file or a program."""
    logins: tuple[str, ...] = ()
    """The files in the home directory that show that a user has logged in."""
    stands_apart: bool = False
    """Whether its variables have no bearing on a client's use of the daemon's credentials for other stores."""


_OF_THE_HUB = (
    "HF_TOKEN",
    "HUGGING_FACE_HUB_TOKEN",
    "HF_ENDPOINT",
    "FSSPEC_HF",
    "FSSPEC_HF_TOKEN",
    "FSSPEC_HF_ENDPOINT",
)

FSSPEC = StoreKind((), "filesystems:FsspecOrigin", ("FSSPEC_",), r"FSSPEC_\w+")
STORES = (
    StoreKind(
        ("s3", "s3a"),
        "s3:S3Origin",
        prefixes=("AWS_", "BOTO_CONFIG"),
        choosing=r"AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|(SESSION|SECURITY)_TOKEN|(DEFAULT_)?PROFILE|ROLE_ARN"
        r"|ENDPOINT_URL(_S3)?|(CONFIG|SHARED_CREDENTIALS|CREDENTIAL|WEB_IDENTITY_TOKEN)_FILE"
        r"|CONTAINER_CREDENTIALS_\w+|EC2_METADATA_SERVICE_ENDPOINT)|BOTO_CONFIG",
        logins=(".aws/credentials", ".aws/config"),
    ),
    StoreKind(
        ("gs", "gcs"),
        "gcs:GcsOrigin",
        prefixes=("GOOGLE_", "GCE_", "GCLOUD_PROJECT", "CLOUDSDK_", "STORAGE_EMULATOR_HOST", "NO_GCE_CHECK"),
        choosing=r"GOOGLE_APPLICATION_CREDENTIALS|GCE_METADATA_(HOST|ROOT|IP)|STORAGE_EMULATOR_HOST"
        r"|CLOUDSDK_(CONFIG|API_ENDPOINT_OVERRIDES_STORAGE)",
        of_guests=(
            *("STORAGE_EMULATOR_HOST", "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE"),
            *("GOOGLE_CLOUD_QUOTA_PROJECT", "GOOGLE_CLOUD_PROJECT"),
        ),
        logins=(".config/gcloud/application_default_credentials.json",),
    ),
    StoreKind(
        ("az", "abfs", "abfss"),
        "azure:AzureOrigin",
        prefixes=("AZURE_", "MSI_", "IDENTITY_", "IMDS_ENDPOINT", "DEFAULT_IDENTITY_CLIENT_ID"),
        choosing=r"AZURE_(STORAGE_\w+|CLIENT_\w+|TENANT_ID|USERNAME|FEDERATED_TOKEN_FILE|CONFIG_DIR|TOKEN_CREDENTIALS"
        r"|(POD_IDENTITY_)?AUTHORITY_HOST)|(MSI|IDENTITY|IMDS)_ENDPOINT|DEFAULT_IDENTITY_CLIENT_ID",
        of_guests=tuple(
            f"AZURE_STORAGE_{name}"
            for name in ("CONNECTION_STRING", "ANON", "ACCOUNT_NAME", "ACCOUNT", "ACCOUNT_KEY", "KEY", "SAS_TOKEN")
        ),
        logins=(".azure",),
    ),
    StoreKind(
        ("hf",),
        "huggingface:HubOrigin",
        prefixes=("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_ENDPOINT", "HF_HOME", "FSSPEC_HF"),
        choosing="|".join(_OF_THE_HUB),
        of_guests=_OF_THE_HUB,
        stands_apart=True,
    ),
    StoreKind(("http", "https"), "web:WebOrigin"),
    StoreKind(("file",), "local:LocalOrigin"),
    FSSPEC,
)

_OTHER_SCHEMES = {one: store.schemes[0] for store in STORES for one in store.schemes[1:] if one != "https"}
_HUB_REPOSITORY = r"hf://(?:(?:datasets|spaces|kernels)/)?[^/@]+/[^/@]+"
_HUB_DEFAULT_REVISION = re.compile(rf"^({_HUB_REPOSITORY})@main(?![^/])")
_NARROWING = re.compile(rf"^({_HUB_REPOSITORY}|az://[^/@]+)@(?:refs/\w+/)?[^/]*")


def store_of(url: str) -> StoreKind:
    """Return the store that has a URL's scheme. fsspec takes every scheme that no other store has."""
    return next((store for store in STORES if url.partition("://")[0] in store.schemes), FSSPEC)


def spellings(url: str) -> list[str]:
    """Return a URL in its store's usual spelling, and then without its revision or account if it names one."""
    scheme, mark, rest = url.partition("://")
    if scheme in _OTHER_SCHEMES:
        url = _OTHER_SCHEMES[scheme] + mark + rest
    if scheme == "hf":
        url = _HUB_DEFAULT_REVISION.sub(r"\1", url.replace("hf://models/", "hf://", 1))
    return list(dict.fromkeys([url, _NARROWING.sub(r"\1", url)])) if "@" in url else [url]


def logins_in(home: str) -> list[str]:
    """Return the files in a home directory that show that its user has logged in to a store."""
    return [file for store in STORES for file in store.logins if os.path.exists(f"{home}/{file}")]
