"""A store's failure in our own words. Its answer can quote a key or a token, so only known parts of it are shown."""

import re

from trtllm_export.storage.requests import StoreError

_STATUS = re.compile(r"(?:status code:? |\(code: )(\d{3})\b")
_CODE = re.compile(r"(?:<Code>|\(code: )([A-Za-z]\w{0,59})[<)]")  # the second form is from inside a batch of deletes
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS or GOOGLE_SERVICE_ACCOUNT",
    "az": "AZURE_STORAGE_ACCOUNT_NAME, and its key, SAS token or identity",
}
_ENDPOINTS = {"s3": "AWS_ENDPOINT_URL and AWS_REGION", "gs": "GOOGLE_BASE_URL", "az": "AZURE_STORAGE_ENDPOINT"}
_AGAIN = "run the same command again"
_BY_CODE = {
    "ExpiredToken": f"The credentials have expired. Renew them, and {_AGAIN}.",
    "TokenRefreshRequired": f"The credentials have expired. Renew them, and {_AGAIN}.",
    "RequestTimeTooSkewed": "This machine's clock is wrong.",
    "NoSuchBucket": "There is no such bucket. Check its name.",
    "ContainerNotFound": "There is no such container. Check its name.",
    "NoSuchUpload": "The upload was aborted, by a lifecycle rule or by another job that writes the same file.",
}
# What the client says when no answer came.
_CAUSES = {
    r"credential|token|169\.254\.169\.254|metadata\.google": "No usable credentials were found. Check {credentials}.",
    r"redirect|incorrect.*region": "The bucket is in another region. Check {endpoint}.",
    r"certificate": "The server's certificate is not trusted. Set SSL_CERT_FILE to its authority's.",
    r"timed ?out|timeout": f"It timed out, also when retried. Check the network and {{endpoint}}, and {_AGAIN}.",
    r"sending request|connect|body|range": "The connection failed, also when retried. Check {endpoint}.",
    r"path segment|illegal": "A name there has an empty part or a control character, which the client cannot handle.",
    r"": "The client cannot use its settings, or the store's answer. Check {endpoint}, and {credentials}.",
}


def explain(url: str, action: str, message: str) -> StoreError:
    scheme = url.partition(":")[0]
    status, code = int(found[1]) if (found := _STATUS.search(message)) else None, _CODE.search(message)
    if code and code[1] in _BY_CODE:
        advice = _BY_CODE[code[1]]
    elif status in (401, 403) or (code and code[1] == "AccessDenied"):
        advice = "The credentials are wrong, have expired, or do not allow this. Check {credentials}."
    elif status == 429 or (status or 0) >= 500:
        advice = f"It is busy or failing, and retrying did not help. Wait, and {_AGAIN}."
    elif status:
        advice = "Check the URL, and {endpoint}."
    else:
        said = re.sub(r"retry_timeout|\S*" + re.escape(url.split("/", 3)[-1]) + r"\S*", "", message)
        advice = next(cause for pattern, cause in _CAUSES.items() if re.search(pattern, said, re.IGNORECASE))
    answer = " ".join(str(word) for word in (status, code and code[1]) if word)
    advice = advice.format(credentials=_CREDENTIALS[scheme], endpoint=_ENDPOINTS[scheme])
    error = StoreError(f"{url} could not be {action}", f"The store answered {answer}. {advice}" if answer else advice)
    error.status = status
    return error
