"""Commas in what is typed."""

import re

import pytest

from tiletune.autotune.cli.options import knob_values, pairs
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.fields import Field

MS = Field("ms", "ints")


@pytest.mark.parametrize(
    ("text", "number", "as_list"),
    [
        ("1,024", "1024", "1,24"),
        ("1,000,000", "1000000", "1,0,0"),
        ("1,32,4,096", "4096", "4,96"),
        ("1,048,576", "1048576", "1,48,576"),
        ("8,192", "8192", "[8,192]"),
        ("32,768", "32768", "[32,768]"),
    ],
)
def test_a_thousands_separator_is_refused_with_a_way_to_write_each_meaning(text, number, as_list):
    for read in (pairs, knob_values):
        with pytest.raises(
            InputError, match=re.escape(f"Write {number} for one number, or {as_list} for a list")
        ):
            read([f"ms={text}"])
    assert len(MS.parse(pairs([f"ms={as_list}"])["ms"])) == len(knob_values([f"ms={as_list}"])["ms"]) > 1


@pytest.mark.parametrize("items", [(167, 183), (1, 32, 512), (1, 512), (128, 256), (2, 0, 100), (1024, 0)])
def test_an_ordinary_list_is_a_list(items):
    word = f"ms={','.join(map(str, items))}"
    assert MS.parse(pairs([word])["ms"]) == items
    assert knob_values([word]) == {"ms": list(map(str, items))}


@pytest.mark.parametrize("kind", ["int", "ints", "any"])
def test_a_field_refuses_it_from_any_source(kind):
    with pytest.raises(InputError, match=r"rite 1024\b"):
        Field("n", kind).parse("1,024")


def test_a_list_as_the_client_spells_it_in_a_query_is_never_in_doubt():
    assert MS.parse("8,192") == (8, 192)
