import pytest
import tiny
from fake_hub import Repo, fake_hub

import compress


@pytest.fixture
def hub(monkeypatch):
    with fake_hub(monkeypatch) as started:
        yield started


def test_a_push_is_private_and_takes_only_the_release(hub, small, out, quick):
    hub.takes_commits = False
    with pytest.raises(compress.CompressError, match="cannot push to me/small"):
        compress.release(small, out, schemes="Q8_0", push="small", **quick)
    released = tiny.contents(out)
    (out / "notes.txt").write_text("Private.")
    hub.takes_commits = True
    made = compress.release(small, out, schemes="Q8_0", push="small", **quick)
    assert hub.repos == {"me/small": Repo(private=True, files=released)}
    assert made.url == f"{hub.url}/me/small"
    assert b"llama-server -hf me/small:Q8_0" in released["README.md"]

    compress.release(small, out, schemes="Q8_0", push="us/open", public=True, **quick)
    assert not hub.repos["us/open"].private


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"push": "me/open"}, "is public: pass --public"),
        ({"push": "me/closed", "public": True}, "is private"),
        ({"push": "a/b/c"}, "write owner/name"),
    ],
)
def test_a_wrong_repository_is_refused_before_any_work(options, message, hub, small, out, quick):
    hub.repos |= {"me/open": Repo(private=False), "me/closed": Repo(private=True)}
    with pytest.raises(compress.CompressError, match=message):
        compress.release(small, out, **quick | options)
    assert not out.exists()


def test_a_wrong_token_is_refused_before_any_work(hub, small, out, quick, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_other")
    with pytest.raises(compress.CompressError, match="hf auth login"):
        compress.release(small, out, push="me/small", **quick)
    assert not out.exists()
