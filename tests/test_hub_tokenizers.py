import json
from functools import partial

import huggingface_hub
import pytest
import servers
import tokenizers
from corpora import stored_ids

import wdsgen
import wdsload

CHAT = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
BY_SETTINGS, BY_OWN_FILE = [[3, 1, 0, 3, 2, 0]], [[4, 1, 0, 4, 2, 0]]


def template(mark):
    return "{% for m in messages %}" + mark + " {{ m.content }}<end>{% endfor %}"


def download_with(monkeypatch, **settings):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", partial(huggingface_hub.hf_hub_download, **settings))


@pytest.fixture
def files(tmp_path, monkeypatch, no_outside_proxy):
    """Those of a model on a hub of its own, with an empty cache."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0, "a": 1, "b": 2, "x": 3, "y": 4}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<end>"])
    files = {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps({"chat_template": template("x")}).encode(),
        "config.json": b'{"eos_token_id": 0}',
        "chat_template.jinja": template("y").encode(),
    }
    with servers.model_hub(files) as url:
        download_with(monkeypatch, endpoint=str(url), token=False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("time.sleep", lambda _: None)  # The hub's client pauses between its attempts.
        yield files


def written(path):
    wdsgen.write_docs([CHAT], path, tokenizer="some/model", messages_field="messages", workers=1)
    return stored_ids(path)


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("name", ["chat_template.jinja", "config.json"])
def test_a_failing_hub_is_not_taken_to_lack_a_file(tmp_path, files, name, status):
    content, files[name] = files[name], status
    with pytest.raises(wdsload.OptionError, match=f"its {name} cannot be fetched"):
        written(tmp_path / "out")
    files[name] = content
    assert written(tmp_path / "out") == BY_OWN_FILE


def test_a_tokenizer_does_without_a_file_that_the_hub_lacks_also_offline(tmp_path, files, monkeypatch):
    del files["chat_template.jinja"]
    assert written(tmp_path / "online") == BY_SETTINGS
    download_with(monkeypatch, local_files_only=True)
    assert written(tmp_path / "offline") == BY_SETTINGS
