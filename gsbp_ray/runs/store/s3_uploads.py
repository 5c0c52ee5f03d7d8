"""Removes the parts of unfinished uploads, which S3 hides and goes on charging for.

pyarrow sends a large file in parts, and has no call to abort that.
"""

import logging
from functools import cache
from typing import Any

from pyarrow import fs

logger = logging.getLogger(__name__)

LEAST_BYTES_IN_PARTS = 5 * 2**20


def abort_uploads(filesystem: fs.S3FileSystem, path: str) -> bool:
    """Those of all files whose path begins so. Returns False if S3 could not be reached."""
    from botocore.exceptions import BotoCoreError, ClientError

    _, (options,) = filesystem.__reduce__()
    names = "scheme", "endpoint_override", "region", "access_key", "secret_key", "session_token"
    (bucket, _, prefix), client = path.partition("/"), _client(*map(options.get, names))
    try:
        pages = client.get_paginator("list_multipart_uploads").paginate(
            Bucket=bucket, Prefix=prefix
        )
        for upload in (upload for page in pages for upload in page.get("Uploads", ())):
            client.abort_multipart_upload(
                Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
            )
    except ClientError as error:
        if error.response["ResponseMetadata"]["HTTPStatusCode"] >= 500:
            return False
        logger.warning(f"Unfinished uploads under {path} could not be removed: {error}")
    except BotoCoreError:
        return False
    return True


@cache
def _client(scheme: str, endpoint: str | None, region: str | None, *keys: str | None) -> Any:
    import botocore.session
    from botocore.config import Config

    names = "aws_access_key_id", "aws_secret_access_key", "aws_session_token"
    return botocore.session.get_session().create_client(
        "s3",
        region_name=region or None,
        endpoint_url=(endpoint if "://" in endpoint else f"{scheme}://{endpoint}")
        if endpoint
        else None,
        config=Config(connect_timeout=3, read_timeout=10, retries={"total_max_attempts": 1}),
        **{name: key or None for name, key in zip(names, keys, strict=True)},
    )
