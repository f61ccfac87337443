import pytest

import tiercache
from tiercache._base.settings import load_settings


def test_arguments_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    (tmp_path / "tiercache").mkdir()
    (tmp_path / "tiercache/config.toml").write_text('job = "file"\nram_limit = "1GiB"\ndisk_limit = "1GB"\n')
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("TIERCACHE_JOB", "variable")
    monkeypatch.setenv("TIERCACHE_RAM_LIMIT", "500000B")
    monkeypatch.setenv("TIERCACHE_DISK_LIMIT", "")
    settings = load_settings({"job": "argument", "ram_limit": None})
    assert (settings.job, settings.ram_limit, settings.disk_limit) == ("argument", 500_000, 10**9)
    assert settings.metadata_ttl == 60


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("RAM_LIMIT", "100000000", "unit"),
        ("RAM_LIMIT", "8G", "8GiB"),
        ("RAM_LIMIT", "0", "64KiB"),
        ("DISK_LIMIT", "-1GiB", "unit"),
        ("METADATA_TTL", "-1", "0"),
        ("METADATA_TTL", "nan", "0"),
        ("AUTOSTART", "maybe", "boolean"),
        ("NETWORK", "wifi", "same-region"),
    ],
)
def test_a_bad_value_names_its_variable(monkeypatch, name, value, said):
    monkeypatch.setenv(f"TIERCACHE_{name}", value)
    with pytest.raises(tiercache.ConfigError, match=f"TIERCACHE_{name}.*{said}"):
        tiercache.connect()


def test_a_mistyped_name_gets_a_suggestion():
    with pytest.raises(tiercache.ConfigError, match="use ram_limit"):
        tiercache.connect(ram_limt="1GiB")


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_from_any_editor(tmp_path, encoding, ending):
    (tmp_path / "c.toml").write_bytes(ending.join(['job = "é"', "", "disk_limit = 0", ""]).encode(encoding))
    settings = load_settings({"config": tmp_path / "c.toml"})
    assert (settings.job, settings.disk_limit) == ("é", 0)


@pytest.mark.parametrize("content", [None, b"job = ", b"ram_limit = 5", b"colour = 1", b"job = '\xe9'"])
def test_a_bad_file_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "c.toml").write_bytes(content)
    with pytest.raises(tiercache.ConfigError, match=r"c\.toml"):
        load_settings({"config": tmp_path / "c.toml"})


def test_a_daemon_gets_its_starters_settings(monkeypatch):
    chosen = load_settings({"ram_limit": "1.5GiB", "disk_limit": "0", "metadata_ttl": "inf", "autostart": False})
    for name, value in chosen.to_environment().items():
        monkeypatch.setenv(name, value)
    assert load_settings().model_dump() == chosen.model_dump()
