"""What shows only in a real process: imports, terminals, pipes, signals and the launchers."""

import contextlib
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import lstmc
from tests.cases import ROOT

COMMAND = [sys.executable, "-m", "lstmc"]


def test_help_loads_nothing_heavy():
    script = (
        "import sys, lstmc.cli.commands\n"
        "for name in ['', *lstmc.cli.commands.group.commands]: assert lstmc.cli.main(f'{name} --help'.split()) == 0\n"
        "print(sorted({'onnx', 'networkx', 'torch', 'llvmlite', 'numpy'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.endswith("\n[]\n")


def test_little_is_imported_before_ctrl_c_can_be_caught():
    script = "import os, sys; old = set(sys.modules); import lstmc.cli; print(*sorted(set(sys.modules) - old))"
    done = subprocess.run([sys.executable, "-S", "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["lstmc", "lstmc.cli", "lstmc.support", "lstmc.support.lazy"]


def test_ctrl_c_during_the_first_import(cli, monkeypatch):
    class Interrupting:
        def find_spec(self, *_):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "lstmc.cli.interrupts", raising=False)
        patch.setattr(sys, "meta_path", [Interrupting()])
        assert cli("--help", status=130).err == "interrupted\n"


NOISY_PLUGIN = """
import ctypes, os, sys, lstmc
print("python")
sys.__stdout__.write("original\\n")
os.system("echo child")
ctypes.CDLL(None).puts(b"c")
lstmc.passes.register("noisy")(lambda module: print("pass") or module)
"""


def test_what_a_plugin_prints_stays_out_of_json(tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY_PLUGIN)
    line = ["dump", "--plugin", "noisy.py", "--passes", "noisy", "--json"]
    done = subprocess.run([*COMMAND, *line], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "func @main" in json.loads(done.stdout)["text"]
    assert set(done.stderr.split()) == {"python", "original", "child", "c", "pass"}


def test_a_failed_command_gives_standard_output_back(cli):
    Path("bad.py").write_text("print('noise')\nraise ValueError")
    outcome = cli("run --plugin bad.py --json", status=2)
    assert (outcome.out, outcome.err.split()[0]) == ("", "noise")
    assert "func @main" in cli("dump").out


def test_a_terminal_gets_the_same_text_in_colour(cli):
    screen, terminal = pty.openpty()
    environment = {name: x for name, x in os.environ.items() if name != "NO_COLOR"} | {"TERM": "xterm"}
    with subprocess.Popen([*COMMAND, "dump"], stdout=terminal, env=environment):
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(screen, 65536):
                shown += chunk
    os.close(screen)
    text = shown.decode().replace("\r\n", "\n")
    assert re.search(r"\x1b\[\d+mfloat32", text)
    assert re.sub(r"\x1b\[[\d;]*m", "", text) == cli("dump").out


def test_a_closed_pipe_ends_the_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "dump"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_command_needs_neither_of_its_streams(cli, monkeypatch, stream):
    with monkeypatch.context() as patch:
        patch.setattr(sys, stream, None)
        cli("dump --passes inline --after-each -o graph.txt")
    assert "after inline" in Path("graph.txt").read_text()


def test_ctrl_c_ends_the_command_without_a_traceback(tmp_path):
    (tmp_path / "wait.py").write_text("import time\nprint('waiting', flush=True)\ntime.sleep(60)")
    with subprocess.Popen(
        [*COMMAND, "run", "--plugin", "wait.py", "-o", "out.npz"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as process:
        assert process.stdout.readline() == b"waiting\n"
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read().strip(), process.wait()) == (b"interrupted", 130)
    assert os.listdir(tmp_path) == ["wait.py"]


INTERRUPTED_PLUGINS = {
    "in a finalizer": "weakref.finalize(set(), signal.raise_signal, signal.SIGINT)",
    "as another error": "try: signal.raise_signal(signal.SIGINT)\nfinally: raise ImportError",
}


@pytest.mark.parametrize("body", INTERRUPTED_PLUGINS.values(), ids=INTERRUPTED_PLUGINS)
def test_ctrl_c_is_not_lost(cli, body):
    Path("stop.py").write_text(f"import signal, time, weakref\n{body}\nfor _ in range(999): time.sleep(0.01)")
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert cli("dump --plugin stop.py -o graph.txt", status=130).err.split()[-1] == "interrupted"
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert os.listdir() == ["stop.py"]


def test_ctrl_c_between_two_files_leaves_a_matching_pair(cli, monkeypatch):
    def replace_then_interrupt(draft, path):
        monkeypatch.setattr(Path, "replace", replace)
        replace(draft, path)
        raise KeyboardInterrupt

    replace = Path.replace
    monkeypatch.setattr(Path, "replace", replace_then_interrupt)
    cli("compile --iterations 1 -o net.o", status=130)
    assert sorted(os.listdir()) == ["net.h", "net.o"]


def test_an_output_keeps_its_permissions_and_its_links(cli):
    Path("private.txt").touch(0o600)
    Path("link.txt").symlink_to("private.txt")
    Path("loop.txt").symlink_to("loop.txt")
    cli("dump -o link.txt")
    cli("dump -o loop.txt")
    assert (text := Path("private.txt").read_text()) == Path("loop.txt").read_text()
    assert str(lstmc.parse(text)) == cli("dump").out
    assert Path("link.txt").is_symlink() and Path("private.txt").stat().st_mode & 0o777 == 0o600


def test_ctrl_c_during_a_write_leaves_the_old_file(cli, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    Path("out.npz").write_text("old")
    monkeypatch.setattr(Path, "replace", interrupt)
    cli("run --backend interpreter -o out.npz", status=130)
    assert os.listdir() == ["out.npz"] and Path("out.npz").read_text() == "old"


def test_the_launchers_install_only_when_the_project_changes(tmp_path):
    """The environment's Python is a script that records how it was called."""
    checkout = tmp_path / "my checkout"
    shutil.copytree(ROOT / "bin", checkout / "bin")
    (checkout / ".venv" / "bin").mkdir(parents=True)
    for program in ("python", "pip"):
        (checkout / ".venv" / "bin" / program).write_text('#!/bin/sh\necho "$*" >> "$CALLS"\n')
        (checkout / ".venv" / "bin" / program).chmod(0o755)
    (tmp_path / "link").symlink_to(checkout / "bin" / "lstmc")

    def calls(launcher, project):
        (checkout / "pyproject.toml").write_text(project)
        (log := tmp_path / "calls").write_text("")
        subprocess.run([launcher, "last"], env=os.environ | {"CALLS": str(log)}, check=True, capture_output=True)
        return [line.split()[-1] for line in log.read_text().splitlines()]

    assert calls(tmp_path / "link", "first") == [".", "last"]
    assert calls(tmp_path / "link", "first") == ["last"]
    assert calls(checkout / "bin" / "test", "second") == [".[test]", "last"]
    assert calls(checkout / "bin" / "test", "second") == calls(tmp_path / "link", "second") == ["last"]
