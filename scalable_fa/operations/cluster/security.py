"""TLS for the clusters that we start. Whoever can connect to a scheduler or a worker can run code as its user."""

from __future__ import annotations

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import dask
from distributed import Security

from scalable_fa.engine.system.files import naming_failures

REQUIRE_ENCRYPTION = "distributed.comm.require-encryption"
ROLES = ("scheduler", "worker", "client")
# Each attribute of a `Security` that holds PEM text or a PEM file's path, and its key in Dask's config.
PEM_SETTINGS = {
    "tls_ca_file": "distributed.comm.tls.ca-file",
    **{f"tls_{role}_{part}": f"distributed.comm.tls.{role}.{part}" for role in ROLES for part in ("cert", "key")},
}


def protocol() -> str:
    """TLS, unless Dask's `require-encryption`, which is null by default, has been set to false."""
    return "tcp://" if dask.config.get(REQUIRE_ENCRYPTION) is False else "tls://"


def cluster_security(roles_here: tuple[str, ...] = ROLES) -> Security:
    """The certificates of a new cluster: the user's own if the scheduler has one, or else a new one in memory.

    The user's are checked for the roles that run on this machine. Those of other roles may exist only elsewhere.
    """
    if protocol() == "tcp://":
        return Security()
    security = Security(require_encryption=True)
    if not security.get_tls_config_for_role("scheduler")["cert"]:
        return Security.temporary()
    for role in roles_here:
        check_certificate(security, role)
    return security


def check_certificate(security: Security, role: str) -> None:
    """Raise a `ValueError` that names the settings, if the certificate of a role is absent or cannot be loaded."""
    settings = f"distributed.comm.tls.ca-file, and cert and key under distributed.comm.tls.{role}"
    try:
        context = security.get_connection_args(role)["ssl_context"]
    except OSError as error:
        raise ValueError(f"Cannot load the {role}'s TLS certificate: {error.strerror}. Check {settings}.") from None
    if context is None:
        raise ValueError(f"TLS needs a certificate for the {role}. Set {settings}.")


@contextmanager
def settings_with_files(security: Security, parent: Path) -> Iterator[dict[str, Any]]:
    """Dask settings that give `security` by paths alone, so that they may go into a job script.

    Keys and certificates that are in memory are written to a private folder in `parent`, which ends with the block.
    """
    settings = {key: getattr(security, attribute) for attribute, key in PEM_SETTINGS.items()}
    in_memory = {key: text for key, text in settings.items() if text and "\n" in text}
    with ExitStack() as stack:
        if in_memory:
            with naming_failures(f"the cluster's key to {parent} (shared-temp-directory chooses the folder)"):
                folder = stack.enter_context(_private_folder(parent))
                for key, text in in_memory.items():
                    path = folder / f"{key}.pem"
                    path.touch(mode=0o600)
                    path.write_text(text)
                    settings[key] = str(path)
        yield {**settings, REQUIRE_ENCRYPTION: security.require_encryption}


@contextmanager
def _private_folder(parent: Path) -> Iterator[Path]:
    """A new folder that only its owner can enter. It is removed at the end, even if this process is killed."""
    parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        temporary = tempfile.TemporaryDirectory(prefix=".scalable-fa-tls-", dir=parent.absolute())
        folder = Path(stack.enter_context(temporary))
        if folder.stat().st_mode & 0o077:
            raise ValueError(
                f"The file system of {parent} cannot keep the cluster's key private. "
                "Set shared-temp-directory, beside the job's cores, to another folder that the compute nodes see."
            )
        # `read` returns when the pipe closes, which it does however this process ends.
        remover = subprocess.Popen(
            ["/bin/sh", "-c", 'trap "" HUP INT TERM; read -r line; rm -rf -- "$0"', folder],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        stack.callback(remover.communicate, b"\n")
        yield folder
