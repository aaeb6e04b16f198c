import pytest
from transformers import HfArgumentParser

import kit
from trainer_plugins import DevicePlacementArguments, DevicePlacementCallback, DevicePlacementConfig

OPTIONS = "device_placement:\n  keep_on_host: cu_*\n  strict: yes\n  max_copy_mib: 1e3\n"
CONFIG = DevicePlacementConfig(keep_on_host=["cu_*"], strict=True, max_copy_mib=1000)
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


def read(tmp_path, content):
    path = tmp_path / "train.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return DevicePlacementCallback.from_yaml(path)


@pytest.mark.parametrize("value", ["true", "yes", "on", '"True"', "{}", "{version: 1}"])
def test_ways_to_say_yes(value, tmp_path):
    assert (
        read(tmp_path, f"device_placement: {value}\nlearning_rate: 1").config
        == DevicePlacementConfig()
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encodings_and_line_ends(encoding, newline, tmp_path):
    assert read(tmp_path, OPTIONS.replace("\n", newline).encode(encoding)).config == CONFIG


def test_merge_keys_are_no_duplicates(tmp_path):
    content = "base: &base {strict: false}\ndevice_placement: {<<: *base, strict: true}"
    assert read(tmp_path, content).config.strict


@pytest.mark.parametrize(
    "content", ["device_placement: false", 'device_placement: "off"', "seed: 1"]
)
def test_false_or_absent_is_inert(content, tmp_path, simulated_device):
    trainer = kit.trainer(
        simulated_device, cls=kit.with_loss(kit.weighted_loss), callbacks=[read(tmp_path, content)]
    )
    with pytest.raises(RuntimeError, match=kit.REFUSAL):
        trainer.train()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("device_placment: true", "'device_placment'; did you mean 'device_placement'"),
        ("device-placement: true", "did you mean 'device_placement'"),
        ("device_placement: {keep_on_hots: x}", "'keep_on_hots'; did you mean 'keep_on_host'"),
        ("device_placement:\nkeep_on_host: x", "'keep_on_host' must be indented"),
        ("device_placement:", "device_placement must be true, false or a mapping"),
        ("device_placement: [x]", "device_placement must be true, false or a mapping"),
        ("device_placement: {strict: 2}", "strict must be true or false, got 2"),
        ("device_placement: {keep_on_host: [1]}", "keep_on_host must be a glob"),
        ("device_placement: {max_copy_mib: -1}", "max_copy_mib must be a number"),
        ("device_placement: {max_copy_mib: .nan}", "max_copy_mib must be a number"),
        ("device_placement: {max_copy_mib: 1GB}", "max_copy_mib must be a number"),
        ("device_placement: {loss_reduction: tokens}", "the nearest is 'token'"),
        ("device_placement: {version: 2}", "upgrade trainer-plugins"),
        (
            "device_placement: true\ndevice_placement: false",
            "line 2: duplicate key 'device_placement'",
        ),
        ("device_placement:\n\tstrict: true", "line 2"),
        ("device_placement: !!python/name:os.getcwd", "could not determine a constructor"),
        ("a: 1\nb:\xa02\nc: 3", "non-breaking spaces"),
        ("- a", "found a list"),
        ("", "found nothing"),
        (b"name: caf\xe9", "UTF-8"),
        ("a: &a [*a]", "aliases expand"),
        pytest.param(BOMB, "aliases expand", id="bomb"),
        pytest.param("a: " + "[" * 5000, "nest too deeply", id="deep"),
        pytest.param("#" * 1_000_001, "over 1 MB", id="large"),
    ],
)
def test_a_bad_file_gets_one_line_with_its_name(content, message, tmp_path):
    with pytest.raises(ValueError, match=message) as caught:
        read(tmp_path, content)
    assert str(caught.value).startswith(str(tmp_path / "train.yaml"))
    assert "\n" not in str(caught.value)


def test_keyword_options_are_checked_and_override_a_config():
    assert not DevicePlacementCallback(CONFIG, strict=False).config.strict
    with pytest.raises(ValueError, match="did you mean 'strict'"):
        DevicePlacementCallback(stict=True)
    with pytest.raises(TypeError, match="by name"):
        DevicePlacementCallback(["lengths"])


@pytest.mark.parametrize(
    ("arguments", "config"),
    [
        ([], None),
        (["--device_placement"], DevicePlacementConfig()),
        (["--device_placement", "False"], None),
        (["--device_placement", '{"strict": true}'], DevicePlacementConfig(strict=True)),
    ],
)
def test_the_command_line_of_a_users_parser(arguments, config):
    (parsed,) = HfArgumentParser(DevicePlacementArguments).parse_args_into_dataclasses(arguments)
    assert parsed.callback().config == config


def test_the_yaml_of_a_users_parser(tmp_path, monkeypatch):
    (path := tmp_path / "train.yaml").write_text(OPTIONS)
    assert (
        HfArgumentParser(DevicePlacementArguments).parse_yaml_file(path)[0].callback().config
        == CONFIG
    )
    parser = pytest.importorskip("trl").TrlParser([DevicePlacementArguments])
    monkeypatch.setattr("sys.argv", ["train.py", "--config", str(path)])
    assert parser.parse_args_and_config()[0].callback().config == CONFIG


@pytest.mark.parametrize("line", ["device_placement.strict: true", "strict: true"])
def test_an_option_outside_the_key_is_warned_of(line, tmp_path):
    (tmp_path / "x.yaml").write_text(f"device_placement:\n  keep_on_host: a, b[1,2]\n{line}\n")
    with pytest.warns(UserWarning, match="indent 'strict:' under 'device_placement:'"):
        config = DevicePlacementCallback.from_yaml(tmp_path / "x.yaml").config
    assert (config.keep_on_host, config.strict) == (("a", "b[1,2]"), False)


def test_every_unknown_option_is_named_at_once():
    with pytest.raises(ValueError, match="'strikt'.*'strict'.*'keep'.*'keep_on_host'"):
        DevicePlacementCallback(strikt=True, keep="a")
