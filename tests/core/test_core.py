"""Patches, stand-ins, notes, and telling the user's code from a library's."""

import importlib
import importlib.util
import inspect
import sys
import textwrap
import traceback
import types
from importlib.machinery import ModuleSpec

import numpy
import pytest
import torch

from trainer_plugins._core import stand_ins
from trainer_plugins._core.frames import is_stock_class, package_of
from trainer_plugins._core.notes import note, say_each_note_once
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.stand_ins import StandIn
from trainer_plugins.simulator._stand_ins.unsupported import as_simulator_error


def test_a_failing_undo_does_not_hold_up_the_others():
    patches, dedent = Patches(), textwrap.dedent
    patches.set(textwrap, "dedent", None)
    patches.on_undo(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        patches.undo()
    assert textwrap.dedent is dedent


def test_an_attribute_behind_a_property_is_restored():
    before = torch.backends.cudnn.enabled
    with Patches() as patches:
        patches.set(torch.backends.cudnn, "enabled", not before)
        assert torch.backends.cudnn.enabled is not before
    assert torch.backends.cudnn.enabled is before


def test_stand_ins_wrap_once_and_run_in_their_order():
    def adding(letter):
        def around(original, text):
            assert list(inspect.signature(original).parameters) == ["text"]
            return original(text + letter)

        return StandIn("textwrap:dedent", around)

    dedent = textwrap.dedent
    with Patches() as patches:
        stand_ins.install(patches, [*map(adding, "abc"), StandIn("textwrap:A.b", print, True)])
        assert (textwrap.dedent(" "), textwrap.dedent.__wrapped__) == ("abc", dedent)
        with pytest.raises(AttributeError, match="renamed"):
            stand_ins.install(patches, [StandIn("textwrap:renamed", print)])


def test_a_note_is_said_once_in_each_run(capsys):
    for _ in range(2):
        with Patches() as patches:
            say_each_note_once(patches)
            note("twice")
            note("twice")
    assert capsys.readouterr().err.count("twice") == 2


def users_package(directory, name, source, monkeypatch):
    (directory / name).mkdir()
    (directory / name / "__init__.py").write_text(source)
    spec = importlib.util.spec_from_file_location(name, directory / name / "__init__.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, name, module)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("name", ["timm", "kernels", "code"])
def test_a_users_package_is_not_the_library_of_its_name(name, tmp_path, monkeypatch):
    module = users_package(tmp_path, name, "class Head: pass", monkeypatch)
    assert (package_of(module.__file__), is_stock_class(module.Head)) == (None, False)


def test_numpys_compiled_code_is_not_the_users():
    with pytest.raises(ValueError, match="larger sample") as caught:
        numpy.random.choice(1, 2, replace=False)
    files = [frame.filename for frame in traceback.extract_tb(caught.tb)]
    assert len(files) > 1
    assert [file for file in files if package_of(file) is None] == [__file__]


def test_a_library_installed_into_any_folder_is_known(tmp_path, monkeypatch):
    (tmp_path / "timm-1.0.dist-info").mkdir()
    (tmp_path / "timm-1.0.dist-info/METADATA").write_text("Name: timm\nVersion: 1.0\n")
    module = users_package(tmp_path, "timm", "class Head: pass", monkeypatch)
    assert (package_of(module.__file__), is_stock_class(module.Head)) == ("timm", True)


def test_what_pip_has_put_beside_the_users_files_is_not_the_users(tmp_path, monkeypatch):
    (tmp_path / "some_thing-1.0.dist-info").mkdir()
    record = 'thing/a.py,sha256=x,1\r\n\r\n"thing/b,c.py",,\r\nlone.py,,\r\n'
    (tmp_path / "some_thing-1.0.dist-info/RECORD").write_text(record)
    monkeypatch.syspath_prepend(tmp_path)
    names = "thing/a.py", "thing/b,c.py", "lone.py", "thing/mine.py", "train.py"
    packages = [package_of(str(tmp_path / name)) for name in names]
    assert packages == ["thing", "thing", "lone", None, None]


def test_an_error_in_a_users_deepspeed_folder_is_the_users(tmp_path, monkeypatch):
    module = users_package(tmp_path, "deepspeed", "def train(): {}['lr']", monkeypatch)
    with pytest.raises(KeyError) as caught:
        module.train()
    assert as_simulator_error(caught.value) is None


def test_an_import_hook_acts_on_its_own_module_where_one_loader_serves_several():
    class Loader:
        def find_spec(self, name, path, target=None):
            return ModuleSpec(name, self) if name.startswith("served_") else None

        def create_module(self, spec): ...

        def exec_module(self, module): ...

    seen = []
    with Patches() as patches:
        patches.add_finder(Loader())
        patches.when_imported("served_first", lambda module: seen.append(module.__name__))
        for name in ("served_first", "served_second"):
            patches.on_undo(sys.modules.pop, importlib.import_module(name).__name__)
    assert seen == ["served_first"]


def test_a_wrapper_of_a_builtin_finds_its_caller_two_frames_up():
    """From Python 3.13 on, more builtins have a signature, whose names are no keywords."""
    owner = types.ModuleType("owner")
    owner.size = len
    with Patches() as patches:
        patches.wrap(owner, "size", lambda original, values: sys._getframe(2))
        assert owner.size([]) is sys._getframe()
