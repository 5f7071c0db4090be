"""A throwaway S3-compatible server on loopback: MinIO."""

import os
import shutil
import subprocess
import time
from contextlib import closing, suppress
from http.client import HTTPConnection

from tests.postgres import free_port

HOW_TO_GET_IT = "MinIO's server is not installed: put `minio` on PATH (conda-forge calls it minio-server)"
BUCKET, KEY_ID, SECRET = "values", "throwaway-key", "throwaway-secret"


def is_installed():
    return shutil.which("minio") is not None


class S3Server:
    def __init__(self, folder):
        self._folder, self._port = folder, free_port()
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._port}",
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_ALLOW_HTTP": "true",
        }
        """With an endpoint and keys, a client looks for no other host."""

    def __enter__(self):
        (self._folder / "data" / BUCKET).mkdir(parents=True)
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self._folder),
            "MINIO_ROOT_USER": KEY_ID,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",  # Otherwise it asks its makers for a newer release.
            "MINIO_CI_CD": "on",  # Sets less memory aside.
        }
        with open(self._folder / "log", "w") as log:
            command = ["minio", "server", "--address", f"127.0.0.1:{self._port}", "data"]
            self._process = subprocess.Popen(
                command, cwd=self._folder, env=environment, stdout=log, stderr=log
            )
        gives_up_at = time.monotonic() + 90
        while not self._is_ready():
            if self._process.poll() is not None or time.monotonic() > gives_up_at:
                self.__exit__()
                raise RuntimeError(f"MinIO did not start: {(self._folder / 'log').read_text()[-2000:]}")
            time.sleep(0.02)
        return self

    def _is_ready(self):
        with suppress(OSError), closing(HTTPConnection("127.0.0.1", self._port, timeout=5)) as connection:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
