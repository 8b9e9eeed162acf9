"""This module asks an OpenID Connect provider who someone is, by the code flow with PKCE."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from burstlane.model.config.oidc import Oidc, protected_url
from burstlane.model.errors import BurstlaneError, InputError
from burstlane.model.roles import NotSignedInError

_TIMEOUT_S = 10
_CLOCK_SKEW_S = 60
# The list must never hold `none`, nor an algorithm whose key is a shared secret.
_ALGORITHMS = [f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)]


class Person(NamedTuple):
    """The provider vouches for this name and these groups."""

    name: str
    groups: list[str]


@dataclass(frozen=True)
class IdentityProvider:
    """This is a client of the config's identity provider."""

    settings: Oidc
    client_secret: str | None
    redirect_uri: str

    def authorization_url(self, state: str, nonce: str, verifier: str) -> str:
        with self._session() as session:
            endpoint = self._metadata(session)["authorization_endpoint"]
            url, _ = session.create_authorization_url(endpoint, state, verifier, nonce=nonce)
        return str(url)

    def person(self, code: str, nonce: str, verifier: str) -> Person:
        """Exchange the code that a browser brought back for the person's name and groups."""
        with self._session() as session:
            metadata = self._metadata(session)
            offered = metadata.get("token_endpoint_auth_methods_supported")
            if self.client_secret and offered and "client_secret_basic" not in offered:
                session.token_endpoint_auth_method = "client_secret_post"
            answer = session.fetch_token(
                metadata["token_endpoint"], code=code, code_verifier=verifier, allow_redirects=False
            )
            keys = _get(session, metadata["jwks_uri"], withhold_token=True)
            claims = checked_claims(self.settings, answer, keys, nonce)
            wanted = (self.settings.user_claim, self.settings.groups_claim)
            if (
                any(_claim(claims, name) is None for name in wanted)
                and "userinfo_endpoint" in metadata
            ):
                more = _get(session, metadata["userinfo_endpoint"])
                claims = more | claims if more.get("sub") == claims["sub"] else claims
        return person_in(self.settings, claims)

    def _metadata(self, session: Any) -> dict[str, Any]:
        """Fetch and check the provider's endpoints. Nothing is cached, so nothing can go stale."""
        issuer = self.settings.issuer
        url = f"{issuer.rstrip('/')}/.well-known/openid-configuration"
        metadata = _get(session, url, withhold_token=True)
        if metadata["issuer"] != issuer:
            raise InputError(
                f"The provider calls itself {str(metadata['issuer'])[:200]!r}. Write `oidc.issuer` "
                "exactly so."
            )
        for key in ("authorization_endpoint", "token_endpoint", "jwks_uri", "userinfo_endpoint"):
            protected_url(metadata.get(key, issuer))
        return metadata

    @contextmanager
    def _session(self) -> Iterator[Any]:
        """Yield an OAuth session, and turn its failures into errors that name the fix."""
        try:
            from authlib.common.errors import AuthlibBaseError
            from authlib.integrations.requests_client import OAuth2Session
        except ImportError:
            raise InputError(
                "Sign-in needs burstlane's `oidc` extra on the server. In its source folder, run: "
                "pip install '.[oidc]'"
            ) from None
        try:
            with OAuth2Session(
                self.settings.client_id,
                self.client_secret,
                scope=" ".join(dict.fromkeys(["openid", *self.settings.scopes])),
                redirect_uri=self.redirect_uri,
                code_challenge_method="S256",
                default_timeout=_TIMEOUT_S,
            ) as session:
                yield session
        except AuthlibBaseError as error:
            raise NotSignedInError(
                f"The provider refused: {str(error)[:300]}. Sign in again; if that fails too, "
                "check `oidc.client_id` and `oidc.client_secret`."
            ) from None
        except BurstlaneError:
            raise
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise BurstlaneError(
                f"The provider at {self.settings.issuer} gave no usable answer "
                f"({type(error).__name__}: {str(error)[:300]}). Check `oidc.issuer`, and that the "
                "server reaches and trusts it."
            ) from None


def checked_claims(settings: Oidc, answer: dict[str, Any], keys: Any, nonce: str) -> dict[str, Any]:
    """Return the ID token's claims, if the provider signed it lately, for us and this sign-in."""
    from authlib.oidc.core import CodeIDToken
    from joserfc import jwt
    from joserfc.errors import JoseError
    from joserfc.jwk import KeySet
    from joserfc.jws import JWSRegistry

    # Providers add headers of their own.
    registry = JWSRegistry(algorithms=_ALGORITHMS, strict_check_header=False)
    expected: dict[str, Any] = {
        "iss": {"essential": True, "value": settings.issuer},
        "aud": {"essential": True, "value": settings.client_id},
    }
    context = {
        "nonce": nonce,
        "client_id": settings.client_id,
        "access_token": answer.get("access_token"),
    }
    try:
        token = jwt.decode(answer["id_token"], KeySet.import_key_set(keys), registry=registry)
        claims = CodeIDToken(token.claims, token.header, expected, context)
        claims.validate(leeway=_CLOCK_SKEW_S)
    except JoseError as error:
        raise NotSignedInError(
            f"The provider's ID token is not valid here: {str(error)[:200]}. Sign in again; if "
            "that fails too, check the server's clock and the config's `oidc`."
        ) from None
    return dict(claims)


def person_in(settings: Oidc, claims: dict[str, Any]) -> Person:
    """Read a person's name and groups from the claims that the config names."""
    name = _claim(claims, settings.user_claim)
    if not isinstance(name, str) or not 0 < len(name) <= 200 or not name.isprintable():
        raise NotSignedInError(
            f"The provider sent no usable `{settings.user_claim}` claim. Add a scope that gives it "
            "to `oidc.scopes`, or set `oidc.user_claim`."
        )
    if settings.user_claim == "email" and claims.get("email_verified") in (False, "false"):
        raise NotSignedInError(
            f"The provider has not verified the address {name}. Verify it there."
        )
    groups = _claim(claims, settings.groups_claim)
    named = [
        group
        for group in (groups if isinstance(groups, list) else [groups])
        if isinstance(group, str)
    ]
    return Person(name, named)


def _claim(claims: dict[str, Any], name: str) -> object:
    if name in claims:  # Some providers name a claim by a URL, dots and all.
        return claims[name]
    value: Any = claims
    for part in name.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value


def _get(session: Any, url: str, **options: bool) -> dict[str, Any]:
    reply = session.get(url, allow_redirects=False, **options)
    reply.raise_for_status()
    return dict(reply.json())
