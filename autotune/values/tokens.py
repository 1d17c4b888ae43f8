"""The service's token, as the service and its clients read it."""

import os

from tiletune.autotune.values.errors import InputError


def read_token(given: str | None = None) -> str | None:
    """By default TILETUNE_TOKEN. No message repeats it."""
    token = (given or os.environ.get("TILETUNE_TOKEN", "")).strip()
    if not token.isprintable():
        raise InputError("the token (TILETUNE_TOKEN) holds a line break or another unprintable character")
    return token or None


def authorization(given: str | None = None) -> dict[bytes, bytes]:
    """The headers that carry it; none where there is no token."""
    token = read_token(given)
    return {b"Authorization": f"Bearer {token}".encode()} if token else {}
