"""This module takes credentials, account ids and public addresses out of text that is shared."""

import re
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address, ip_network

_SECRET_NAME = r"(?:token|secret|password|signature|\w_key)"
_BEFORE_A_PROJECT = r"\bprojects/|--project=|\b(?:in|on) (?:the )?project "
_PATTERNS = {
    r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)": "<key>",
    r"(?<=://)[^\s/@]+@": "<login>@",
    r"(https?://[^\s?\"']+)\?[^\s\"']+": r"\1?<query>",  # A signed URL is a credential.
    rf"(?i)(bearer |{_SECRET_NAME}[\"']?\s*[=:]\s*[\"']?)[^\s\"',]{{8,}}": r"\1<secret>",
    r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b|\bblt_[\w-]+|\bya29\.[\w.-]+|\beyJ[\w-]+\.[\w.-]+": "<secret>",
    r"(arn:[\w-]+:(?:iam|sts)::\d+:[\w-]+)/[\w+=,.@/-]*\w": r"\1/<name>",
    r"(?<![\w.])\d{12}(?!\w)": "<account>",
    r"(?i)\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b": "<id>",
    r"[\w.+-]{1,100}@[\w-]+(?:\.[\w-]+)*\.(?!service\b)[a-z]{2,}\b": "<email>",
    rf"({_BEFORE_A_PROJECT})[a-z0-9][a-z0-9.:-]*[a-z0-9]": r"\1<project>",
}
_LONG_WORD = re.compile(r"[A-Za-z0-9+/]{40,}=*|[\w-]{32,}")
_ADDRESS = re.compile(r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\d)")
_INTERNAL = ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "127.0.0.0/8", "169.254.0.0/16")
_INTERNAL_NETWORKS = [ip_network(network) for network in (*_INTERNAL, "0.0.0.0/8", "255.0.0.0/8")]


def redact(text: str, private: Mapping[str, str]) -> str:
    """Replace whatever has the shape of a secret or an id, and each of the `private` words."""
    for pattern, replacement in _PATTERNS.items():
        text = re.sub(pattern, replacement, text)
    for word in sorted(private, key=len, reverse=True):
        text = text.replace(word, private[word])
    return _ADDRESS.sub(_without_public_address, _LONG_WORD.sub(_without_random_word, text))


def _without_random_word(found: re.Match[str]) -> str:
    """Hide a long word that looks random. Names and paths seldom change case in mid-word."""
    word = found[0]
    is_mixed = re.search("[a-z][A-Z]", word) and re.search("[0-9_-]", word)
    return "<secret>" if is_mixed else re.sub(r"[0-9a-f]{32,}", "<secret>", word)


def _without_public_address(found: re.Match[str]) -> str:
    with suppress(ValueError):  # A version number may look like one.
        if not any(ip_address(found[0]) in network for network in _INTERNAL_NETWORKS):
            return "<address>"
    return found[0]
