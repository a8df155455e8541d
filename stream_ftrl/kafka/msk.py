"""Amazon MSK's IAM login, which is OAUTHBEARER with a token from AWS's signer."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from stream_ftrl.errors import SettingsError


def with_msk_login(properties: Mapping[str, Any]) -> Mapping[str, Any]:
    """Turn `sasl.mechanism: AWS_MSK_IAM` into what librdkafka knows. Others stay as they are."""
    if properties.get("sasl.mechanism") != "AWS_MSK_IAM":
        return properties
    rest = dict(properties)
    if not (region := rest.pop("aws.region", os.environ.get("AWS_REGION"))):
        raise SettingsError("kafka: AWS_MSK_IAM needs aws.region, or the variable AWS_REGION")
    _token(region)  # a callback that fails gives only a timeout
    login = {"sasl.mechanism": "OAUTHBEARER", "oauth_cb": partial(_token, region)}
    return {"security.protocol": "SASL_SSL", **rest, **login}


def _token(region: str, _config: str | None = None) -> tuple[str, float]:
    try:
        from aws_msk_iam_sasl_signer import MSKAuthTokenProvider

        token, expiry = MSKAuthTokenProvider.generate_auth_token(region)
    except ImportError:
        raise SettingsError("AWS_MSK_IAM needs: pip install 'stream-ftrl[msk]'") from None
    except Exception as error:  # botocore's, whose text may quote a credential
        raise SettingsError(
            f"kafka: AWS's signer gave no token ({type(error).__name__}). "
            "Check that this process has AWS credentials."
        ) from None
    return token, expiry / 1000
