"""One identity's OAuth tokens for Google Cloud and for Azure."""

from tiercache._base.identity import Identity
from tiercache._origins.base import CredentialProvider
from tiercache._origins.credentials import Login, Secret


class Token(Secret, frozen=True):
    value: str
    project: str | None = None


class TokenSession(Login[Token]):
    async def _resolve(self) -> None:
        await self._ask("token", {"cloud": self.cloud})


class GoogleSession(TokenSession):
    cloud, library = "Google", "google.auth"
    remedy = "set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`"

    def __init__(self, identity: Identity, provider: CredentialProvider | None = None) -> None:
        gcloud = identity.path("CLOUDSDK_CONFIG", ".config/gcloud")
        file = identity.environment.get("GOOGLE_APPLICATION_CREDENTIALS")
        super().__init__(identity, Token, [file or f"{gcloud}/application_default_credentials.json"], provider)


class AzureSession(TokenSession):
    cloud, library = "Azure", "azure.identity"
    remedy = "set AZURE_STORAGE_CONNECTION_STRING, AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN, run `az login`"

    def __init__(self, identity: Identity, provider: CredentialProvider | None = None) -> None:
        super().__init__(
            identity, Token, [f"{identity.path('AZURE_CONFIG_DIR', '.azure')}/azureProfile.json"], provider
        )
