import pytest

from support.results import begin
from tiletune.autotune.store.stats import summaries
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.catalog import builtin_schemas
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.records import Workload
from tiletune.service.dashboard.filters import ShapeFilter

SCHEMA = builtin_schemas()["grouped_gemm"]
SHAPES = {
    "Qwen gate_up decode": {"ms": "1,2", "n": 768, "k": 4096},
    "Qwen gate_up prefill": {"ms": "100,200", "n": 768, "k": 2048, "dtype": "f16"},
    "Qwen down decode": {"ms": "2,1", "n": 4096, "k": 384},
}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    with Store.open(tmp_path_factory.mktemp("filters") / "results.db") as store:
        for name, fields in SHAPES.items():
            begin(store, SCHEMA, fields, Workload(name))
        rows = summaries.select(store.stats.summaries().groups())
    return lambda text: sorted(
        list(SHAPES).index(r.name) for r in ShapeFilter.parse(text, SCHEMA).apply(rows)
    )


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["", "  ", "qwen"], [0, 1, 2]),
        (["N=768", "n = 768", "n==768", "n=768,", "768", "GATE", "n=\N{NO-BREAK SPACE}768\t"], [0, 1]),
        (["n=768, k=4096", "n=768,k=4096", "K=4096; N=768", "768 4096", "768,4096", "decode gate"], [0]),
        (["ms=1,2", "ms=[1, 2]", "ms=1,2,n=768", "n=768 decode"], [0]),
        (["4096", "4,096", "k=4096 k=384", "dtype=BF16", "bf16", "qwen decode"], [0, 2]),
        (["409", "n=768 down"], []),
    ],
)
def test_a_filter_reads_as_it_was_meant(found, texts, expected):
    assert {text: found(text) for text in texts} == dict.fromkeys(texts, expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("nn=768", "did you mean 'n'"), ("n=", "both sides"), ("=768", "both sides"), ("k=4,096", "write 4096")],
)
def test_a_slip_is_named(found, text, cause):
    with pytest.raises(InputError, match=cause):
        found(text)
