import itertools
import json
import os
import ssl
import threading
from collections import Counter, deque
from contextvars import ContextVar

import pytest
import urllib3
from werkzeug.wrappers import Response

from recam.core.errors import RecamError, ShardError, UsageError
from recam.storage import files, s3
from tests.s3_server import error


@pytest.fixture
def fresh_client():
    s3._connection.cache_clear()
    yield
    s3._connection.cache_clear()


@pytest.mark.parametrize("refusal", [(503, "SlowDown"), (500, "InternalError"), (403, "AccessDenied")])
def test_every_operation_outlasts_passing_errors(moto, bucket, tmp_path, monkeypatch, refusal):
    monkeypatch.setattr(s3.random, "uniform", lambda *_: 0)
    seen = set()

    def refuse_each_request_once(request, answer):
        key = (request.method, request.full_path)
        if key in seen:
            return answer()
        seen.add(key)
        return error(*refusal)

    with moto.intercepting(refuse_each_request_once):
        files.write(f"{bucket}/a", b"content")
        files.move(f"{bucket}/a", f"{bucket}/b")
        files.copy(f"{bucket}/b", f"{tmp_path}/c")
        files.copy(f"{tmp_path}/c", f"{bucket}/d")
        files.delete(f"{bucket}/b")
        [left] = files.walk(bucket)
        assert files.RangeReader(left, 3).read() == b"tent" and files.stat(left.uri) == left


def test_threads_that_begin_together_share_one_client(bucket, monkeypatch):
    sessions, session = [], s3.boto3.Session
    monkeypatch.setattr(s3.boto3, "Session", lambda: sessions.append(1) or session())
    s3._connection.cache_clear()
    files.in_parallel(files.stat, [f"{bucket}/{number}" for number in range(16)])
    assert len(sessions) == 1


def test_a_body_that_breaks_off_is_fetched_again(moto, bucket):
    files.write(f"{bucket}/a", b"content")
    requests = itertools.count()

    def break_off_once(_, answer):
        response = answer()
        if next(requests) == 0:
            response.response = [b"con"]
        return response

    with moto.intercepting(break_off_once):
        assert files.read(f"{bucket}/a") == b"content"
    assert next(requests) == 2


def test_a_tls_error_in_the_middle_of_a_body_is_retried(moto, bucket, monkeypatch):
    files.write(f"{bucket}/a", b"content")
    reads, read = itertools.count(), urllib3.HTTPResponse._fp_read

    def bad_record_once(response, *arguments, **keywords):
        if next(reads) == 0:
            raise ssl.SSLError("decryption failed or bad record mac")
        return read(response, *arguments, **keywords)

    monkeypatch.setattr(urllib3.HTTPResponse, "_fp_read", bad_record_once)
    assert files.read(f"{bucket}/a") == b"content" and next(reads) > 1


def test_a_credentials_service_that_misses_an_answer_is_asked_again(moto, bucket, fresh_client, monkeypatch):
    keys = {"AccessKeyId": "a", "SecretAccessKey": "b", "Token": "c", "Expiration": "2999-01-01T00:00:00Z"}
    asked = itertools.count()

    def credentials_service(request, answer):
        if not request.path.startswith("/latest/"):
            return answer()
        return (
            error(503, "Busy") if next(asked) < 2 else Response(json.dumps(keys) if "role" in request.path else "role")
        )

    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", os.environ["AWS_ENDPOINT_URL"])  # the mock, on loopback
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with moto.intercepting(credentials_service):
        assert files.walk(bucket) == [] and next(asked) > 3


def test_off_a_cluster_our_client_asks_no_instance_and_the_programs_own_still_may(fresh_client, monkeypatch):
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    assert not s3._connection(1).asks_instance and "AWS_EC2_METADATA_DISABLED" not in os.environ


def test_a_server_that_is_away_is_waited_for_but_not_for_ever(moto, bucket, monkeypatch):
    moto.stop()
    try:
        with monkeypatch.context() as patch, pytest.raises(RecamError, match=r"Could not connect.*AWS_ENDPOINT_URL"):
            patch.setattr(s3, "_retry_limits", ContextVar("brief", default=s3._RetryLimits(away=0.2)))  # noqa: B039
            files.write(f"{bucket}/a", b"")
    finally:
        threading.Timer(0.5, moto.start).start()
    files.write(f"{bucket}/a", b"back")
    assert files.read(f"{bucket}/a") == b"back"


def test_a_servers_words_are_not_repeated_since_they_may_hold_a_key(moto, bucket):
    with (
        moto.intercepting(lambda *_: error(403, "InvalidAccessKeyId", "test-key-id is unknown")),
        pytest.raises(UsageError, match="does not accept the keys") as refusal,
    ):
        files.walk(bucket)
    assert "test-key-id" not in str(refusal.value)


@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_a_real_server_refuses_wrong_keys(real_s3, bucket, fresh_client, monkeypatch, variable):
    monkeypatch.setenv(variable, "hunter2")
    with s3.short_retries(), pytest.raises(UsageError, match="keys") as refusal:
        files.walk(bucket)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN"])
def test_a_key_that_ends_in_a_line_break_is_not_quoted(bucket, fresh_client, monkeypatch, variable):
    monkeypatch.setenv(variable, "hunter2\n")
    with pytest.raises(UsageError, match="holds a line break") as refusal:
        files.walk(bucket)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("code", ["InvalidObjectState", "AccessDenied"])
def test_an_archived_or_forbidden_object_is_that_shards_fault_alone(moto, bucket, code):
    files.write(f"{bucket}/a", b"content")
    file = files.stat(f"{bucket}/a")
    with s3.short_retries(), moto.intercepting(lambda *_: error(403, code)), pytest.raises(ShardError):
        files.RangeReader(file).read()


def test_short_retries_hold_in_their_own_thread_and_its_parallel_requests():
    inside, may_leave, usual = threading.Event(), threading.Event(), s3._retry_limits.get()

    def other_thread():
        with s3.short_retries():
            inside.set()
            may_leave.wait(60)

    (other := threading.Thread(target=other_thread)).start()
    assert inside.wait(60) and s3._retry_limits.get() == usual
    with s3.short_retries():
        may_leave.set()
        other.join()
        assert files.in_parallel(lambda _: s3._retry_limits.get().away, range(3)) == [15] * 3
    assert s3._retry_limits.get() == usual


def test_only_the_failed_part_of_an_upload_is_sent_again(moto, bucket, tmp_path):
    (tmp_path / "large").write_bytes(content := os.urandom(17 << 20))
    sent = Counter()

    def fail_the_second_part_once(request, answer):
        sent[part := request.args.get("partNumber")] += 1
        response = answer()
        return error(500, "InternalError") if part == "2" and sent[part] == 1 else response

    with moto.intercepting(fail_the_second_part_once):
        files.copy(str(tmp_path / "large"), f"{bucket}/large")
    assert [sent[part] for part in "123"] == [1, 2, 1] and files.read(f"{bucket}/large") == content


@pytest.mark.parametrize(("seconds_ago", "retried"), [(5, 1), (31, 30)])
def test_a_denial_is_retried_briefly_only_just_after_a_lasting_one(monkeypatch, seconds_ago, retried):
    denial = s3.failures.ClientError({"Error": {"Code": "AccessDenied"}, "ResponseMetadata": {}}, "GetObject")
    monkeypatch.setattr(s3, "_lasting_denials", deque([s3.time.monotonic() - seconds_ago]))
    assert s3._seconds_to_retry(denial, s3._RetryLimits()) == retried
