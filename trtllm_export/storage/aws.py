"""The two things that obstore cannot do for S3, done by botocore: read a profile, and abort unfinished uploads."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from typing import Any

from trtllm_export.base.errors import needs_extra
from trtllm_export.storage.requests import StoreError

_OTHER_CREDENTIALS = ("AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE")
_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_FRESH_FOR = timedelta(minutes=9)  # botocore renews credentials that have less than 10 minutes left


@contextmanager
def _session(failure: str) -> Iterator[Any]:
    with needs_extra("cloud", "S3"):
        import botocore.session
        from botocore.exceptions import BotoCoreError, ClientError
    try:
        yield botocore.session.get_session()
    except (BotoCoreError, ClientError) as error:  # whose text can quote a credential
        cause = error.response["Error"].get("Code") if isinstance(error, ClientError) else type(error).__name__
        raise StoreError(f"{failure} ({cause})") from None


def profile_options(settings: Mapping[str, str]) -> dict[str, Any]:
    """obstore's arguments for what the AWS CLI's files say. As there, variables come first."""
    has_files = any(os.path.isfile(os.path.expanduser(settings.get(name, path))) for name, path in _FILES.items())
    if any(name in settings for name in _OTHER_CREDENTIALS) or not (has_files or "AWS_PROFILE" in settings):
        return {}
    failure = "the AWS profile gives no credentials; check AWS_PROFILE, or log in again"
    with _session(failure) as session:
        profile, credentials = session.get_scoped_config(), session.get_credentials()
        if credentials is None:
            raise StoreError(failure)
        credentials.get_frozen_credentials()

    def provide() -> dict[str, Any]:
        key, secret, token = credentials.get_frozen_credentials()[:3]
        until = datetime.now(timezone.utc) + _FRESH_FOR
        return {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": until}

    options: dict[str, Any] = {"credential_provider": provide}
    for option, field in (("region", "region"), ("endpoint", "endpoint_url")):
        if field in profile and not any(option.upper() in name for name in settings):
            options[option] = profile[field]
    return options


def abort_uploads(url: str, key: str, settings: Mapping[str, str]) -> None:
    """Every unfinished upload to exactly that key. `url` is the bucket's."""
    endpoint = settings.get("AWS_ENDPOINT_URL_S3") or settings.get("AWS_ENDPOINT_URL") or settings.get("AWS_ENDPOINT")
    bucket = url.partition("://")[2]
    with _session(f"unfinished uploads to {url}/{key} could not be aborted") as session:
        client = session.create_client("s3", settings.get("AWS_REGION"), endpoint_url=endpoint)
        for page in client.get_paginator("list_multipart_uploads").paginate(Bucket=bucket, Prefix=key):
            for upload in page.get("Uploads", ()):
                if upload["Key"] == key:
                    client.abort_multipart_upload(Bucket=bucket, Key=key, UploadId=upload["UploadId"])
