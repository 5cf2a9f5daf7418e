"""`s3://BUCKET/FOLDER`. botocore finds the credentials and signs one URL for each file; the rest is plain HTTP."""

import os
import threading
from typing import Any

from urllib3.util import Url

from wdsload.errors import StorageError
from wdsload.extras import require
from wdsload.storage.http import HttpStore, RefusedError
from wdsload.storage.remote import Body
from wdsload.storage.retry import TransientError
from wdsload.storage.secrecy import unlogged

SIGNATURE_LIFE_S = 3600


class _Signer:
    """A botocore client takes a tenth of a second to make, so the connections of one process share it."""

    def __init__(self) -> None:
        self.pid, self.lock = os.getpid(), threading.Lock()
        self.client: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Signer, ()


class S3Store(HttpStore):
    """Takes s3fs's names for its options, since the writer passes the same ones to s3fs."""

    _option_names = (HttpStore._option_names - {"headers"}) | {
        *("key", "secret", "token", "profile", "anon", "endpoint_url", "client_kwargs", "requester_pays")
    }
    _how_to_log_in = (
        "Check that the credentials (AWS_ACCESS_KEY_ID, AWS_PROFILE or storage_options) are current and allow"
        " s3:GetObject. S3 also answers so for a file that does not exist."
    )
    _signer: _Signer | None = None
    _region: str | None = None

    def _connect(self) -> None:
        super()._connect()
        if self._signer is None or self._signer.pid != os.getpid():
            self._signer = _Signer()

    def _ca_file(self) -> str | None:
        return super()._ca_file() or os.environ.get("AWS_CA_BUNDLE")

    def _request(self, path: str, start: int, stop: int | None, stall_s: float) -> Body:
        assert self._signer
        client = self._signer.client
        try:
            return super()._request(path, start, stop, stall_s)
        except RefusedError:
            if client is None:
                raise
        # Keys that came from a file or the environment may have been replaced there.
        with self._signer.lock:
            if self._signer.client is client:
                self._signer.client = None
        return super()._request(path, start, stop, stall_s)

    def _locate(self, path: str) -> tuple[Url, dict[str, str]]:
        errors = require("botocore.exceptions", "s3", "Reading s3://")
        bucket, _, folder = self.location[len("s3://") :].partition("/")
        request = {"Bucket": bucket, "Key": "/".join(part for part in (folder.strip("/"), path) if part)}
        if self.access.options.get("requester_pays"):
            request["RequestPayer"] = "requester"
        assert self._signer
        try:
            with self._signer.lock, unlogged():
                self._signer.client = self._signer.client or self._new_client()
                url = self._signer.client.generate_presigned_url("get_object", request, SIGNATURE_LIFE_S)
        except errors.NoCredentialsError:
            raise StorageError(
                f"No AWS credentials were found for {self.describe()}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
                ' or AWS_PROFILE; for a public bucket, pass storage_options={"anon": True}.'
            ) from None
        except (errors.CredentialRetrievalError, errors.ConnectionError):
            raise TransientError("the credentials could not be renewed") from None
        except (errors.BotoCoreError, errors.ClientError, ValueError) as error:
            raise StorageError(f"{self.describe()} cannot be signed: {error}. Check the AWS settings.") from None
        return self._parse(url, path), {}

    def _new_client(self) -> Any:
        import botocore.config
        import botocore.session

        options = self.access.options
        settings = {
            "endpoint_url": options.get("endpoint_url"),
            "aws_access_key_id": options.get("key"),
            "aws_secret_access_key": options.get("secret"),
            "aws_session_token": options.get("token"),
            "config": botocore.config.Config(signature_version=botocore.UNSIGNED if options.get("anon") else "s3v4"),
            **options.get("client_kwargs", {}),
            **({"region_name": self._region} if self._region else {}),
        }
        return botocore.session.Session(profile=options.get("profile")).create_client("s3", **settings)

    def _refused(self, path: str, response: Any, aged: bool) -> None:
        """Sign again: for the bucket's own region, or with credentials that are looked up afresh."""
        assert self._signer
        region = response.headers.get("x-amz-bucket-region")
        moved = response.status in (301, 400) and region not in (None, self._region)
        if moved or aged:
            with self._signer.lock:
                self._region, self._signer.client = region or self._region, None
            raise TransientError(f"status {response.status}")
