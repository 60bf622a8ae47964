"""Runs boto3 with its default configuration. Usage: with_boto3.py STEP BUCKET"""

import hashlib
import hmac
import io
import json
import os
import sys
import urllib.error
import urllib.request
import zlib
from base64 import b64encode
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

boto3 = import_module("boto3")
botocore = import_module("botocore")
BUCKET = sys.argv[2]
MIB = 1 << 20


def get_error(call: Callable[[], object]) -> str:
    """Returns the error that `call` raises."""
    try:
        call()
    except botocore.exceptions.ClientError as error:
        return str(error)
    return "no error"


def send_request(url: str, data: bytes | None = None, headers: dict[str, str] | None = None) -> str:
    """Returns the status and the body of the response to a request without the SDK."""
    request = urllib.request.Request(url, data, headers or {}, method="PUT" if data else "GET")
    try:
        with urllib.request.urlopen(request) as response:
            return f"{response.status} {response.read().decode()}"
    except urllib.error.HTTPError as error:
        return f"{error.code} {error.read().decode()}"


def transfer_objects() -> object:
    data = os.urandom(9 * MIB)
    configurations: list[dict[str, Any]] = [
        {},
        {"s3": {"addressing_style": "path"}},
        {"s3": {"payload_signing_enabled": True}, "request_checksum_calculation": "when_required"},
        {"s3": {"payload_signing_enabled": False}, "request_checksum_calculation": "when_required"},
    ]
    for index, configuration in enumerate(configurations):
        s3 = boto3.client("s3", config=botocore.config.Config(**configuration))
        key = f"python/{index}/a b+c (ü)=&.txt"
        s3.put_object(Bucket=BUCKET, Key=key, Body=data[:MIB], Metadata={"note": "a  b"})
        assert s3.get_object(Bucket=BUCKET, Key=key)["Body"].read() == data[:MIB]
    s3 = boto3.client("s3")
    s3.upload_fileobj(io.BytesIO(data), BUCKET, "python/multipart")
    s3.copy_object(Bucket=BUCKET, Key="python/copy", CopySource=f"{BUCKET}/python/multipart")
    assert s3.get_object(Bucket=BUCKET, Key="python/copy")["Body"].read() == data
    parameters = {"Bucket": BUCKET, "Key": "python/presigned ü"}
    upload_url = s3.generate_presigned_url("put_object", parameters)
    url = s3.generate_presigned_url("get_object", parameters)
    return {
        "count": s3.list_objects_v2(Bucket=BUCKET, Prefix="python/")["KeyCount"],
        "upload": send_request(upload_url, data=b"hi", headers={"Content-Type": "a/b"}),
        "download": send_request(url),
        "tampered": send_request(url.replace("presigned", "other")),
        "url": url,
        "copy": get_error(lambda: s3.copy_object(Bucket=BUCKET, Key="a", CopySource="theirs/a")),
    }


def upload_signed_chunks(key: str, chunks: list[bytes], has_trailer: bool) -> str:
    """Uploads `chunks` as the Java SDK does. botocore signs only the head."""
    credentials = boto3.Session().get_credentials()
    url = f"https://{BUCKET}.s3.us-east-1.amazonaws.com/{key}"
    payload = "STREAMING-AWS4-HMAC-SHA256-PAYLOAD" + "-TRAILER" * has_trailer
    headers = {
        "Content-Encoding": "aws-chunked",
        "X-Amz-Content-SHA256": payload,
        "X-Amz-Decoded-Content-Length": str(sum(map(len, chunks))),
    }
    if has_trailer:
        headers["X-Amz-Trailer"] = "x-amz-checksum-crc32"
    request = botocore.awsrequest.AWSRequest("PUT", url, headers)
    botocore.auth.SigV4Auth(credentials, "s3", "us-east-1").add_auth(request)
    timestamp, signature = request.headers["X-Amz-Date"], request.headers["Authorization"][-64:]
    scope = f"{timestamp[:8]}/us-east-1/s3/aws4_request"
    signing_key = f"AWS4{credentials.secret_key}".encode()
    for part in scope.split("/"):
        signing_key = hmac.digest(signing_key, part.encode(), "sha256")

    def sign_next(kind: str, *parts: bytes) -> str:
        nonlocal signature
        hashes = [hashlib.sha256(part).hexdigest() for part in parts]
        text = "\n".join([f"AWS4-HMAC-SHA256-{kind}", timestamp, scope, signature, *hashes])
        signature = hmac.digest(signing_key, text.encode(), "sha256").hex()
        return str(signature)

    body = b""
    for chunk in [*chunks, b""]:
        body += f"{len(chunk):x};chunk-signature={sign_next('PAYLOAD', b'', chunk)}\r\n".encode()
        body += chunk + b"\r\n" * bool(chunk)
    if has_trailer:
        checksum = b64encode(zlib.crc32(b"".join(chunks)).to_bytes(4, "big"))
        field = b"x-amz-checksum-crc32:" + checksum
        trailer_signature = sign_next("TRAILER", field + b"\n")
        body += field + f"\r\nx-amz-trailer-signature:{trailer_signature}\r\n".encode()
    return send_request(url, data=body + b"\r\n", headers=dict(request.headers))


def transfer_signed_chunks() -> object:
    chunks = [os.urandom(128 * 1024) for _ in range(8)] + [b"end"]
    results = []
    for has_trailer in (False, True):
        results.append(upload_signed_chunks(f"chunks/{has_trailer}", chunks, has_trailer))
        body = boto3.client("s3").get_object(Bucket=BUCKET, Key=f"chunks/{has_trailer}")["Body"]
        assert body.read() == b"".join(chunks)
    placeholder = os.environ["AWS_ACCESS_KEY_ID"].encode()
    halves = [chunks[0] + placeholder[:36], placeholder[36:] + chunks[1]]
    return [*results, upload_signed_chunks("chunks/split", halves, False)]


def upload_unusual_keys() -> object:
    for style in ("virtual", "path"):
        s3 = boto3.client("s3", config=botocore.config.Config(s3={"addressing_style": style}))
        for key in ("a//b", "/a/../b/./c", "日本 語;%2F?#"):
            s3.put_object(Bucket=BUCKET, Key=key, Body=b"data")
    return get_error(lambda: s3.put_object(Bucket=BUCKET, Key="../theirs/a", Body=b"data"))


def upload_large_object() -> object:
    with Path("large").open("wb+") as file:
        file.truncate(int(sys.argv[3]) * MIB)
        return boto3.client("s3").put_object(Bucket=BUCKET, Key="large", Body=file)["ETag"]


def assume_role() -> object:
    role = boto3.client("sts").assume_role(
        RoleArn="arn:aws:iam::111122223333:role/app", RoleSessionName="inside"
    )
    keys = role["Credentials"]
    session = boto3.Session(keys["AccessKeyId"], keys["SecretAccessKey"], keys["SessionToken"])
    return {
        "keys": str(keys),
        "identity": session.client("sts").get_caller_identity()["UserId"],
        "expired": get_error(lambda: session.client("s3").get_object(Bucket=BUCKET, Key="expired")),
        "denied": get_error(lambda: boto3.client("iam").create_access_key()),
    }


def stream_model() -> object:
    model = "arn:aws:bedrock:us-east-1:111122223333:inference-profile/us.model-v1:0"
    messages = [{"role": "user", "content": [{"text": "hi"}]}]
    response = boto3.client("bedrock-runtime").converse_stream(modelId=model, messages=messages)
    return [event["contentBlockDelta"]["delta"]["text"] for event in response["stream"]]


def call_unlisted_endpoints() -> object:
    return [
        get_error(lambda: boto3.client("s3").get_object(Bucket="theirs", Key="a")),
        get_error(lambda: boto3.client("sts", region_name="eu-west-1").get_caller_identity()),
        get_error(lambda: boto3.client("sqs").list_queues()),
        get_error(lambda: boto3.client("shield").list_protections()),
    ]


STEPS = [
    call_unlisted_endpoints,
    transfer_objects,
    transfer_signed_chunks,
    upload_unusual_keys,
    upload_large_object,
    assume_role,
    stream_model,
]
print(json.dumps(next(step for step in STEPS if step.__name__ == sys.argv[1])()))
