"""The one export that the ranks of a job share."""

import asyncio
import functools
import random

import pytest
from fastapi import Request

from support.made_up import GPU, NEW, OLD, OTHER_GPU, SCHEMA, failed, passed, study
from tiletune.autotune.exchange.document import to_text
from tiletune.autotune.store import tables
from tiletune.autotune.values.records import Limits, Timing, Workload
from tiletune.service.api.winners import LatestExport
from tiletune.service.responses import Piece, tagged, tagged_pieces


def afresh(store, kernel=None, device=None):
    return "".join(to_text(store.snapshot(kernel, device)))


def text(export, kernel=None, device=None):
    return b"".join(piece.plain() for piece in export.pieces(kernel, device)).decode()


def change_something(store, rng):
    chosen = study(
        rng.choice((8, 70, 600)),
        kernel=rng.choice(("scale", "other")),
        device=rng.choice((GPU, OTHER_GPU)),
        environment=rng.choice((OLD, NEW)),
    )
    block, figure = rng.choice((64, 128)), rng.uniform(1, 9)
    phase = rng.choice(("screen", "final", "validation"))
    store.note_device(chosen.device, chosen.environment)
    rng.choice(
        [
            lambda: store.record(chosen, [passed(block, figure, phase)]),
            lambda: store.record(chosen, [passed(block, figure)]),
            lambda: store.record(chosen, [failed(block, rng.choice(("wrong", "crashed")), phase)]),
            lambda: store.record_baselines(chosen, {"torch": Timing(figure)}),
            lambda: store.open_study(chosen, Workload(flops=figure)),
            lambda: store.record_limits(chosen.device, Limits(figure, figure, figure)),
            lambda: store.save_kernel(SCHEMA, f"v{block}"),
        ]
    )()


def test_it_is_always_what_an_export_would_write(store, monkeypatch):
    monkeypatch.setattr(store, "changes", functools.partial(store.changes, shapes=2))
    export, rng = LatestExport(store), random.Random(0)
    for _ in range(50):
        for _ in range(rng.randrange(9)):
            change_something(store, rng)
        filters = rng.choice((None, None, "scale")), rng.choice((None, None, GPU.name))
        assert text(export, *filters) == afresh(store, *filters)
    assert text(export).count('"winner": "') > 5


@pytest.mark.parametrize(
    "change",
    [
        lambda store: store.record(study(1), [failed(64)]),
        lambda store: store.open_study(study(2), Workload("renamed")),
    ],
    ids=["a winner fails", "a shape with only a withdrawal is renamed"],
)
def test_it_follows_a_study_that_has_no_winner(store, change):
    store.record(study(1), [passed(64)])
    store.record(study(2), [failed(64, "wrong")])
    export = LatestExport(store)
    before = text(export)
    change(store)
    assert before != text(export) == afresh(store)


def test_it_starts_again_when_the_database_is_restored(store):
    export = LatestExport(store)
    store.record(study(1), [passed(64)])
    restored, revision = text(export), store.revision()
    store.record(study(2), [passed(64)])
    assert text(export) != restored
    with store._database.writing() as connection:
        connection.execute(tables.winners.delete().filter_by(study_id=2))
        connection.execute(tables.shapes.update().filter_by(id=2), {"revision": 0})
        connection.execute(tables.counter.update(), {"revision": revision})
    assert text(export) == restored


def test_it_starts_again_when_the_database_is_restored_while_it_reads(store, monkeypatch):
    store.record(study(1), [passed(64)])
    restored, revision, changes, asked = afresh(store), store.revision(), store.changes, []
    for n in (2, 3):
        store.record(study(n), [passed(64)])

    def two_shapes_then_restore(*question):
        asked.append(question)
        assert len(asked) < 10, "it waits for a revision that is gone"
        found = changes(*question, shapes=2)
        with store._database.writing() as connection:
            connection.execute(tables.winners.delete().where(tables.winners.c.study_id > 1))
            connection.execute(tables.shapes.update().where(tables.shapes.c.id > 1), {"revision": 0})
            connection.execute(tables.counter.update(), {"revision": revision})
        return found

    monkeypatch.setattr(store, "changes", two_shapes_then_restore)
    assert text(LatestExport(store)) == restored


def test_only_a_changed_shape_is_read_again_and_the_other_texts_are_shared(store, monkeypatch):
    for n in range(1, 6):
        store.record(study(n), [passed(64)])
    export = LatestExport(store)
    before, read, changes = export.pieces(None, None), [], store.changes
    monkeypatch.setattr(store, "changes", lambda *question: read.append(changes(*question)) or read[-1])
    store.record(study(3), [passed(128)])
    pairs = zip(before, export.pieces(None, None), strict=True)
    assert [old is new for old, new in pairs if b'"trials"' in old.plain()] == [True, True, False, True, True]
    assert [list(each.studies) for each in read] == [[study(3)]]


def test_a_long_reply_goes_out_in_chunks_with_the_headers_of_a_whole_one():
    scope, sent = {"type": "http", "headers": []}, []
    texts = ["[0", *(f",{number}" for number in range(1, 50_000)), ",0" * 5000, "]"]
    pieces = list(map(Piece, texts))
    whole = tagged(Request(scope), [*range(50_000), *[0] * 5000])

    async def send(message):
        sent.append(message)

    asyncio.run(tagged_pieces(Request(scope), pieces)(scope, asyncio.Event().wait, send))
    chunks = [message["body"] for message in sent[1:]]
    assert b"".join(chunks) == whole.body and max(map(len, chunks)) < len(whole.body) / 4
    assert len(pieces[-2].stored) < len(texts[-2]) / 5
    headers = dict(sent[0]["headers"])
    assert headers == dict(whole.raw_headers) | {b"etag": headers[b"etag"]}
    again = Request(scope | {"headers": [(b"if-none-match", headers[b"etag"])]})
    assert tagged_pieces(again, pieces).status_code == 304
    assert tagged_pieces(again, [*pieces[:-2], Piece(",1" * 5000), pieces[-1]]).status_code == 200
