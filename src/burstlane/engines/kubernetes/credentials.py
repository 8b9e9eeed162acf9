"""This module makes a signed-in HTTP client from a pod's service account or a kubeconfig."""

import base64
import json
import math
import os
import subprocess
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import httpx2 as httpx
import msgspec
import yaml
from lightkube.config import client_adapter
from lightkube.config.kubeconfig import KubeConfig, SingleConfig
from lightkube.config.models import User, UserExec
from lightkube.core.exceptions import ConfigError

from burstlane.model.errors import BurstlaneError, near_miss

_PLUGIN_TIMEOUT_S = 30
_REQUEST_TIMEOUT_S = 10
# A file that is not a kubeconfig raises one of these on its way through lightkube.
_MALFORMED = (yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError)


class Session(NamedTuple):
    """A session is an HTTP client, with the Unix time at which its credentials expire."""

    client: httpx.Client
    expires_at: float


def sign_in(kubeconfig: str | None, context: str | None) -> Session:
    """Return a new session. Every file is read afresh, so rotated credentials are picked up."""
    config, expires_at = _load(kubeconfig, context), math.inf
    user = config.user or User()
    if user.exec and not (user.token or user.token_file):
        user, expires_at = _run_plugin(user.exec, config)
    elif user.token_file:
        user = msgspec.structs.replace(user, token_file=str(config.abs_file(user.token_file)))
    settings = client_adapter.ConnectionParams(timeout=httpx.Timeout(_REQUEST_TIMEOUT_S))
    try:
        return Session(client_adapter.Client(config._replace(user=user), settings), expires_at)
    except (ConfigError, OSError, ValueError) as error:
        raise BurstlaneError(
            f"The credentials of context {config.context_name!r} can't be used: {error}. "
            "Check that `kubectl get nodes` works with them."
        ) from None


def _load(kubeconfig: str | None, context: str | None) -> SingleConfig:
    """Return the chosen context: from the kubeconfig or, inside a pod, its service account."""
    named = kubeconfig or os.environ.get("KUBECONFIG")
    try:
        if not (kubeconfig or context) and "KUBERNETES_SERVICE_HOST" in os.environ and not named:
            configs = [KubeConfig.from_service_account()]
        else:
            files = [kubeconfig] if kubeconfig else (named or "~/.kube/config").split(os.pathsep)
            present = [file for file in files if Path(file).expanduser().is_file()]
            configs = [KubeConfig.from_file(file) for file in present or files[:1]]
        context = context or next(
            filter(None, (config.current_context for config in configs)), None
        )
        for config in configs:
            if context in config.contexts and (chosen := config.get(context)):
                return chosen
    except (ConfigError, OSError) as error:
        raise BurstlaneError(
            f"There are no Kubernetes credentials: {error}. Set `kubernetes.kubeconfig`."
        ) from None
    except _MALFORMED as error:
        # The parser's own message would quote the line, which may hold a key.
        raise BurstlaneError(
            f"{named or '~/.kube/config'} is not a whole kubeconfig ({type(error).__name__}). "
            "Write one with `kubectl config view --flatten --minify`."
        ) from None
    known = [name for config in configs for name in config.contexts]
    problem = f"no context named {context!r}" if context else "no current context"
    raise BurstlaneError(
        f"The kubeconfig has {problem}. Set `kubernetes.context`. {near_miss(context or '', known)}"
    )


def _run_plugin(plugin: UserExec, config: SingleConfig) -> tuple[User, float]:
    """Run the kubeconfig's credential plug-in, and return its credentials and their expiry.

    lightkube's own runner lacks the v1 protocol, certificates, expiry and a time limit.
    """
    cluster = {"server": config.cluster.server}
    if config.cluster.certificate_auth_data:
        cluster["certificate-authority-data"] = config.cluster.certificate_auth_data
    question = {
        "apiVersion": plugin.apiVersion,
        "kind": "ExecCredential",
        "spec": {"interactive": False, "cluster": cluster},
    }
    env = {variable.name: variable.value for variable in plugin.env or ()}
    program = str(config.abs_file(plugin.command)) if os.sep in plugin.command else plugin.command
    who = f"The kubeconfig's plug-in `{plugin.command}`"
    try:
        done = subprocess.run(
            [program, *(plugin.args or ())],
            env={**os.environ, **env, "KUBERNETES_EXEC_INFO": json.dumps(question)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PLUGIN_TIMEOUT_S,
        )
    except OSError as error:
        hint = plugin.installHint or "Install it where the server runs."
        raise BurstlaneError(f"{who} can't be run: {error.strerror}. {hint}") from None
    except subprocess.TimeoutExpired:
        raise BurstlaneError(
            f"{who} gave no answer in {_PLUGIN_TIMEOUT_S} s. It has to work with nobody signing in."
        ) from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()[-500:]
        raise BurstlaneError(f"{who} exited with code {done.returncode}: {said}")
    try:
        return _credential(json.loads(done.stdout)["status"])
    except _MALFORMED:
        raise BurstlaneError(f"{who} printed no token or certificate. Try it by hand.") from None


def _credential(status: dict[str, Any]) -> tuple[User, float]:
    expiry = status.get("expirationTimestamp")
    expires_at = datetime.fromisoformat(expiry).timestamp() if expiry else math.inf
    if status.get("token"):
        return User(token=status["token"]), expires_at
    certificate, key = (
        base64.b64encode(status[field].encode()).decode()
        for field in ("clientCertificateData", "clientKeyData")
    )
    return User(client_cert_data=certificate, client_key_data=key), expires_at
