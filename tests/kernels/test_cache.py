import pytest

from qbench_kernels import cache, files, host


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("QBENCH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_entry_comes_back():
    cache.save("key", b"code")
    assert (cache.load("key"), cache.load("other")) == (b"code", None)


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_absent(folder, damage):
    cache.save("key", b"code")
    (entry,) = folder.glob("*/*")
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.load("key") is None


@pytest.mark.parametrize(("what", "other"), [("cpu_name", "i486"), ("cpu_features", frozenset({"mmx"}))])
def test_another_cpus_entry_is_never_loaded(folder, monkeypatch, what, other):
    with monkeypatch.context() as patch:
        patch.setattr(host, what, lambda: other)
        cache.save("key", b"foreign")
    assert cache.load("key") is None
    (foreign,) = folder.glob("*/*")
    foreign.rename(cache._path("key"))
    assert cache.load("key") is None


def test_an_edit_to_any_source_changes_the_digest(tmp_path):
    source = tmp_path / "inner" / "emitter.py"
    source.parent.mkdir()
    digests = set()
    for text in ("old", "new"):
        source.write_text(text)
        digests.add(cache.source_digest.__wrapped__(tmp_path))
    assert len(digests) == 2


def test_a_cache_that_cannot_be_written_is_bypassed(folder):
    folder.write_text("a file, which stops root too")
    cache.save("key", b"code")
    assert cache.load("key") is None


def test_a_failed_write_leaves_the_old_file(tmp_path):
    target = tmp_path / "file"
    target.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), files.atomic_write(target) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
