import pytest

from tiletune.autotune.cluster import source_bundle
from tiletune.autotune.values.errors import InputError

FILES = {
    "my.py": "import torch, tiles\nfrom pkg.maths import f",
    "tiles.py": "import my",
    "pkg/maths.py": "import shared",
    "shared.py": "",
    "unrelated.py": "",
}


@pytest.fixture
def target(tmp_path):
    (tmp_path / "home" / "pkg").mkdir(parents=True)
    for name, text in FILES.items():
        (tmp_path / "home" / name).write_text(text)
    return f"{tmp_path}/home/my.py:scale"


def test_a_file_travels_with_what_it_imports_from_its_folder_and_nothing_else(target, tmp_path):
    copy = source_bundle.SourceBundle.of(source_bundle.SourceBundle.of(target).unpack(tmp_path / "node"))
    assert copy.target == f"{tmp_path}/node/my.py:scale"
    assert copy.files == {name: text.encode() for name, text in FILES.items() if name != "unrelated.py"}


def test_a_file_in_the_same_place_is_used_only_if_it_is_the_same(target, tmp_path):
    packed = source_bundle.SourceBundle.of(target)
    assert packed.is_here()
    (tmp_path / "home" / "shared.py").write_text("BLOCK = 2")
    assert not packed.is_here()


def test_too_much_source_is_refused(target, monkeypatch):
    monkeypatch.setattr(source_bundle, "MAX_BYTES", 50)
    with pytest.raises(InputError, match="install it on every node"):
        source_bundle.SourceBundle.of(target)
