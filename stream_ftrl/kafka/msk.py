"""Amazon MSK's IAM login, which is OAUTHBEARER with a token from AWS's signer."""

import os
from collections.abc import Mapping
from typing import Any

from stream_ftrl.errors import SettingsError


def with_msk_login(properties: Mapping[str, Any]) -> Mapping[str, Any]:
    """Turn `sasl.mechanism: AWS_MSK_IAM` into what librdkafka knows. Others stay as they are."""
    if properties.get("sasl.mechanism") != "AWS_MSK_IAM":
        return properties
    rest = dict(properties)
    if not (region := rest.pop("aws.region", os.environ.get("AWS_REGION"))):
        raise SettingsError("kafka: AWS_MSK_IAM needs aws.region, or the variable AWS_REGION")
    tokens = _Tokens(region)
    tokens()  # a callback that fails gives only a timeout
    login = {"sasl.mechanism": "OAUTHBEARER", "oauth_cb": tokens}
    return {"security.protocol": "SASL_SSL", **rest, **login}


class _Tokens:
    """One client's tokens. A broker refuses a connection's next token if it has another principal.

    An assumed role's principal includes the session's name, and botocore makes one up whenever it
    looks for credentials. Those that it has found keep their name as they renew themselves.
    """

    def __init__(self, region: str) -> None:
        self._region = region
        self._credentials: Any = None

    def __call__(self, _config: str | None = None) -> tuple[str, float]:
        try:
            token, expiry = self._sign()
        except ImportError:
            raise SettingsError("AWS_MSK_IAM needs: pip install 'stream-ftrl[msk]'") from None
        except Exception as error:  # botocore's, whose text may quote a credential
            raise SettingsError(
                f"kafka: AWS's signer gave no token ({type(error).__name__}). "
                "Check that this process has AWS credentials."
            ) from None
        return token, expiry / 1000

    def _sign(self) -> Any:
        from aws_msk_iam_sasl_signer import MSKAuthTokenProvider as signer
        from botocore.credentials import CredentialProvider, RefreshableCredentials
        from botocore.exceptions import NoCredentialsError
        from botocore.session import Session

        if not isinstance(self._credentials, RefreshableCredentials):  # keys in a file may change
            self._credentials = Session().get_credentials()
        if self._credentials is None:
            raise NoCredentialsError
        provider = CredentialProvider()
        provider.load = self._credentials.get_frozen_credentials
        return signer.generate_auth_token_from_credentials_provider(self._region, provider)
