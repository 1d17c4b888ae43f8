"""Finds winners for calls in a running program."""

from tiletune.autotune.lookup.query import Call
from tiletune.autotune.values.answer import Answer


def find(call: Call) -> Answer | None:
    return None
