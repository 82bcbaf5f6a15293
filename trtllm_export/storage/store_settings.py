"""The variables that configure a store's client."""

import os
import re
from collections.abc import Mapping

from trtllm_export.storage.requests import StoreError

_STARTS = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
_ENDPOINTS = re.compile(r"AWS_ENDPOINT(_URL(_S3)?)?|GOOGLE_BASE_URL|AZURE_(STORAGE_)?ENDPOINT")
_WORDS = re.compile(
    r"AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|(DEFAULT_)?REGION)"
    r"|GOOGLE_BEARER_TOKEN|AZURE_STORAGE_(ACCOUNT_NAME|TOKEN)"
)
_CONNECTION = (
    *("timeout", "connect_timeout", "read_timeout", "pool_idle_timeout", "pool_max_idle_per_host"),
    *("allow_http", "allow_invalid_certificates", "http1_only", "http2_only", "user_agent"),
    *("proxy_url", "proxy_ca_certificate", "proxy_excludes"),
)


def settings_for(scheme: str) -> tuple[tuple[str, str], ...]:
    return tuple(item for item in os.environ.items() if item[0].startswith(_STARTS[scheme]))


def check_settings(settings: Mapping[str, str]) -> None:
    """The client would crash on these. No value is shown, since it may be a secret."""
    for name, value in settings.items():
        if _ENDPOINTS.fullmatch(name) and not re.fullmatch(r"https?://[!-~]+", value):
            raise StoreError(f"{name} is not a URL", "Expected https://HOST or http://HOST:PORT, with no spaces.")
        if _WORDS.fullmatch(name) and not re.fullmatch(r"[ -~]*", value):
            raise StoreError(
                f"{name} holds a line break, or another character that cannot be sent",
                "A value that was copied from a file often ends in a line break. Remove it.",
            )


def connection_options(scheme: str, settings: Mapping[str, str], profile_endpoint: str) -> dict[str, str]:
    """Once it is given any such option, the client reads none of them from its variables."""
    options = {"timeout": "5m"}  # the default of 30 s is too short for a large part on a shared link
    endpoints = [profile_endpoint, *(value for name, value in settings.items() if _ENDPOINTS.fullmatch(name))]
    if any(endpoint.startswith("http://") for endpoint in endpoints):
        options["allow_http"] = "true"
    given = {name.removeprefix(_STARTS[scheme]).lower(): value for name, value in settings.items()}
    return options | {name: given[name] for name in _CONNECTION if name in given}
