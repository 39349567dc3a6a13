import pytest

from qbench_kernels import verdicts


@pytest.fixture(autouse=True)
def fresh_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("QBENCH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(verdicts, "_known", {})


def never():
    raise KeyboardInterrupt


def test_a_later_process_does_not_check_again():
    assert verdicts.is_trusted("new", "source", lambda: True)
    verdicts._known.clear()
    assert verdicts.is_trusted("new", "source", never)


def test_a_mismatch_warns_once_in_each_process():
    for check in (lambda: False, never):
        verdicts._known.clear()
        with pytest.warns(RuntimeWarning, match="new kernels gave a wrong result") as caught:
            assert not any(verdicts.is_trusted("new", "source", check) for _ in range(3))
        assert len(caught) == 1


def test_other_source_another_version_and_an_interrupted_check_have_no_verdict(monkeypatch):
    assert verdicts.is_trusted("new", "source", lambda: True)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            verdicts.is_trusted("new", "other source", never)
    verdicts._known.clear()
    monkeypatch.setattr(verdicts, "_VERSION", 0)
    with pytest.raises(KeyboardInterrupt):
        verdicts.is_trusted("new", "source", never)
