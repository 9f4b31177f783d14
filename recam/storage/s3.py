"""Send requests to S3, retry them while the server is away, and explain its refusals."""

import logging
import os
import random
import re
import ssl
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from threading import Lock
from typing import Any, NamedTuple, TypeVar

import boto3
import urllib3
from boto3.exceptions import Boto3Error, RetriesExceededError, S3UploadFailedError
from botocore import exceptions as failures
from botocore.config import Config

from recam.core import heartbeat
from recam.core.environment import NO_METADATA, is_local
from recam.core.errors import RecamError, UsageError, first_line

SCHEME = "s3://"
_DENIED = {"AccessDenied", "403"}
_WRONG_KEYS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "ExpiredToken"}
_BUSY = {"SlowDown", "RequestTimeout", "ConditionalRequestConflict", "TooManyRequests"}
_BROKEN_BODY = (urllib3.exceptions.HTTPError, ssl.SSLError)  # botocore wraps only some of these
_BROKEN_LINK = (
    *_BROKEN_BODY,
    failures.CredentialRetrievalError,
    failures.MetadataRetrievalError,
    failures.ConnectionError,
    failures.HTTPClientError,
    failures.IncompleteReadError,
    RetriesExceededError,
)
_LONGEST_PAUSE = 5.0
_CREDENTIALS_SECONDS = 60
_TRIES_OF_A_PART = 4

Result = TypeVar("Result")
log = logging.getLogger(__name__)


class _RetryLimits(NamedTuple):
    """`_RetryLimits` holds the seconds for which a request is retried, if S3 is away and if it denies access."""

    away: float = 900
    denied: float = 30  # S3 under load denies in passing


_retry_limits = ContextVar("retry_limits", default=_RetryLimits())  # noqa: B039
_lasting_denials: deque[float] = deque(maxlen=1)  # when the last one was given up on
_connecting = Lock()  # or each of a new process's threads would build a client, which takes time and memory


@contextmanager
def short_retries() -> Iterator[None]:
    """Make S3 requests in the block give up quickly, in this thread only.

    It is for a job's first requests, where a failure is more likely a mistake than an outage.
    """
    usual = _retry_limits.set(_RetryLimits(away=15, denied=0))
    try:
        yield
    finally:
        _retry_limits.reset(usual)


def split(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix(SCHEME).partition("/")
    return bucket, key


def request(uri: str, send: Callable[[Any], Result], in_parts: bool = False) -> Result:
    """Call `send` with the S3 client and return its result, retrying with backoff while the failure may pass.

    botocore's own retries do not cover a response's body. For a transfer `in_parts`, the client first retries a failed
    part alone.
    """
    started, pause, limits = time.monotonic(), 0.1, _retry_limits.get()
    while True:
        heartbeat.tick()
        try:
            with _connecting:
                client = _connection(_TRIES_OF_A_PART if in_parts else 1).client
            return send(client)
        except (failures.BotoCoreError, failures.ClientError, Boto3Error, *_BROKEN_BODY) as wrapped:
            error: BaseException = wrapped
            if isinstance(wrapped, S3UploadFailedError) and wrapped.__context__:
                error = wrapped.__context__
            if time.monotonic() - started >= _seconds_to_retry(error, limits):
                if _code(error) in _DENIED and limits.denied:
                    _lasting_denials.append(time.monotonic())
                raise _explained(uri, error) from None
            if isinstance(error, failures.NoCredentialsError):
                _connection.cache_clear()  # a client never looks for them again
        if pause < _LONGEST_PAUSE <= 2 * pause:
            log.warning("S3 does not answer for %s. Trying for up to %.0f seconds.", uri, limits.away)
        time.sleep(random.uniform(pause / 2, pause))
        pause = min(2 * pause, _LONGEST_PAUSE)


def conditional(send: Callable[[], Result]) -> Result | None:
    """Return the result of an S3 call, or None if the object is missing or is not the version that the call names."""
    try:
        return send()
    except failures.ClientError as error:
        if _code(error) in ("NoSuchKey", "PreconditionFailed"):
            return None
        raise


class Access(NamedTuple):
    """An `Access` holds the endpoint, region and keys that recam uses, for a library with an S3 client of its own."""

    endpoint: str | None  # None for Amazon's
    region: str
    key_id: str
    secret: str
    token: str | None


def access(uri: str) -> Access:
    """Return the endpoint, region and current keys for the bucket of `uri`, so that no library looks them up itself."""
    bucket, key = split(uri)
    listing = request(uri, lambda client: client.list_objects_v2(Bucket=bucket, Prefix=f"{key}/", MaxKeys=1))
    connection = _connection(1)
    settings, keys = connection.client.meta, connection.credentials.get_frozen_credentials()
    region = listing["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region", settings.region_name)
    endpoint = None if settings.endpoint_url.endswith(".amazonaws.com") else settings.endpoint_url
    return Access(endpoint, region, keys.access_key, keys.secret_key, keys.token)


class _Connection(NamedTuple):
    client: Any
    credentials: Any
    asks_instance: bool  # for credentials; that service may miss an answer


@cache
def _connection(tries: int) -> _Connection:
    config = Config(retries={"total_max_attempts": tries}, max_pool_connections=32, connect_timeout=5, read_timeout=30)
    disables_metadata = is_local() and NO_METADATA not in os.environ
    if disables_metadata:
        os.environ[NO_METADATA] = "true"  # only while our client is made, since the program may have others
    try:
        session = boto3.Session()
        client = session.client("s3", config=config)
        return _Connection(client, session.get_credentials(), os.getenv(NO_METADATA, "").lower() != "true")
    except ValueError:  # its message would repeat the address, with any password in it
        raise UsageError("AWS_ENDPOINT_URL is not a valid address. Write it as https://HOST:PORT.") from None
    finally:
        if disables_metadata:
            os.environ.pop(NO_METADATA, None)


def _code(error: BaseException) -> str:
    return str(error.response.get("Error", {}).get("Code")) if isinstance(error, failures.ClientError) else ""


def _is_malformed_key(error: BaseException) -> bool:
    return isinstance(error, failures.HTTPClientError) and isinstance(error.kwargs.get("error"), ValueError)


def _seconds_to_retry(error: BaseException, limits: _RetryLimits) -> float:
    """Return for how many seconds a request that failed with `error` is worth retrying."""
    status = error.response["ResponseMetadata"].get("HTTPStatusCode") if isinstance(error, failures.ClientError) else 0
    if _is_malformed_key(error):
        return 0
    if isinstance(error, failures.NoCredentialsError):
        return min(limits.away, _CREDENTIALS_SECONDS) if _connection(1).asks_instance else 0
    if isinstance(error, _BROKEN_LINK) or status in (429, 500, 502, 503, 504) or _code(error) in _BUSY:
        return limits.away
    if _code(error) not in _DENIED:
        return 0
    # Just after a lasting denial the next is given up on quickly, or each of many forbidden files would take as long.
    follows_another = any(time.monotonic() - then < limits.denied for then in _lasting_denials.copy())
    return min(limits.denied, 1) if follows_another else limits.denied


def _explained(uri: str, error: BaseException) -> RecamError:
    """Turn an S3 client's error into one of recam's, which gives a remedy and quotes no key."""
    if isinstance(error, failures.NoCredentialsError | failures.PartialCredentialsError | failures.ProfileNotFound):
        return UsageError(
            f"No AWS credentials for {uri}. Set AWS_PROFILE or the AWS key variables; "
            "to use this machine's EC2 role, set AWS_EC2_METADATA_DISABLED=false."
        )
    if _is_malformed_key(error):  # its message quotes the header, key and all
        return UsageError("An AWS key or token holds a line break or another stray character. Check their variables.")
    # A server's own words may quote a key, so only its code is shown.
    code = _code(error)
    if code in _WRONG_KEYS:
        return UsageError(f"{uri}: S3 does not accept the keys ({code}). Check AWS_PROFILE or the AWS key variables.")
    if code in _DENIED or code in ("NoSuchBucket", "InvalidBucketName"):
        return UsageError(f"{uri}: S3 answers {code}. Check the bucket's name, your keys and your rights to it.")
    if code == "InvalidObjectState":
        return UsageError(f"{uri}: S3 has archived it. Restore it, or leave it out.")
    if isinstance(error, failures.ParamValidationError):
        return UsageError(f"{uri} is no valid S3 location. Write s3://BUCKET/KEY.")
    cause = f"S3 answers {code}" if code else re.sub(r"//[^/\s]*@", "//", first_line(error))
    return RecamError(f"{uri}: {cause}. Check the server and AWS_ENDPOINT_URL, and run the command again.")
