"""No command loses a file, or leaves one behind, whatever ends it."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import undertow as ut
from undertow import scratch
from undertow.cli import main
from undertow.learning import driver

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs links, signals and /dev/full")
HMM = ut.HMM([0.5, 0.5], [[0.8, 0.2], [0.3, 0.7]], {"y": ut.Gaussian([0, 4], 1)}, labels=["α", "β"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("temporary").mkdir()
    HMM.save("model.json")
    np.savetxt("data.csv", HMM.sample(200, rng=0)["y"], header="y", comments="")


def contents():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def shell(line):
    """The exit status and standard error of a line in which `undertow` is the program."""
    script = f'undertow() {{ "{sys.executable}" -m undertow "$@"; }}; {line}'
    done = subprocess.run(["sh", "-c", script], capture_output=True, text=True, timeout=240)
    return done.returncode, done.stderr


def other_name(name, how):
    alias = f"alias{Path(name).suffix}"
    match how:
        case "link":
            os.symlink(name, alias)
        case "link by way of a missing folder":
            os.symlink(f"missing/../{name}", alias)
        case "hard link":
            os.link(name, alias)
        case "linked folder":
            os.symlink(".", "temporary/here")
            return f"temporary/here/../{name}"
        case _:
            return how.format(name)
    return alias


@pytest.mark.parametrize(
    "how", ["{}", "~/{}", "temporary/../{}", "link", "link by way of a missing folder", "hard link", "linked folder"]
)
@pytest.mark.parametrize(
    ("command", "victim"),
    [
        ("fit data.csv --model model.json -o", "model.json"),
        ("convert model.json", "model.json"),
        ("smooth model.json data.csv -o", "data.csv"),
        ("score model.json data.csv -o", "data.csv"),
        ("forecast model.json data.csv -n 1 -o", "data.csv"),
        ("sample model.json --given data.csv -o", "data.csv"),
    ],
)
def test_no_spelling_of_an_input_is_an_output(command, victim, how, capsys):
    output = other_name(victim, how)
    before = contents()
    assert main([*command.split(), output]) == 1
    assert "is an input" in capsys.readouterr().err and contents() == before


@pytest.mark.parametrize(
    "line", ["decode model.json - -o data.csv < data.csv", "decode model.json data.csv >> data.csv"]
)
def test_the_shell_cannot_make_an_input_an_output(line):
    before = contents()
    status, said = shell(f"undertow {line}")
    assert status == 1 and "input" in said and contents() == before


@pytest.mark.parametrize("checkpoint", ["model.json", "data.csv", "~/new.json"])
def test_a_checkpoint_overwrites_nothing(checkpoint):
    before = contents()
    assert main(["fit", "data.csv", "--model", "model.json", "--checkpoint", checkpoint, "-o", "new.json"]) == 1
    assert contents() == before


def test_an_output_that_is_a_folder_is_refused_before_the_work(capsys):
    Path("out.json").mkdir()
    assert main(["fit", "absent.csv", "--states", "2", "-o", "out.json"]) == 1
    assert "is a folder" in capsys.readouterr().err


@pytest.mark.parametrize("how", ["--states 2", "--states 2-3", "--family linear-gaussian --states 1"])
def test_an_interrupted_fit_replaces_nothing(how, monkeypatch, capsys):
    def interrupt(run):
        raise KeyboardInterrupt

    monkeypatch.setattr(driver.Run, "advance", interrupt)
    for output, saved in [("model", "model.unfinished"), ("model", "model.unfinished-2"), ("new", "new")]:
        before = contents()
        assert main(["fit", "data.csv", *how.split(), "-o", f"{output}.json"]) == 130
        assert f"unfinished model is in {saved}.json" in capsys.readouterr().err
        assert contents() == before | {f"{saved}.json": Path(f"{saved}.json").read_bytes()}
        assert np.isfinite(ut.load(f"{saved}.json").log_likelihood({"y": [0.0, 1.0]}))


@pytest.mark.parametrize("output", [[], ["-o", "old.csv"]])
def test_an_error_in_the_data_is_not_blamed_on_the_output(output, capsys):
    Path("old.csv").write_text("good")
    before = contents()
    assert main(["smooth", "model.json", "absent.csv", *output]) == 1
    assert capsys.readouterr().err.startswith("undertow: absent.csv: ") and contents() == before


@pytest.mark.parametrize(
    "line",
    [
        "--help > /dev/full",
        "info model.json > /dev/full",
        "info model.json >&-",
        "smooth model.json data.csv > /dev/full",
        "stream model.json < data.csv > /dev/full",
    ],
)
def test_an_output_that_cannot_be_written_gives_one_line(line):
    status, said = shell(f"undertow {line}")
    assert status == 1 and said.startswith("undertow: Standard output: ") and said.count("\n") == 1


def test_a_summary_survives_a_locale_without_its_labels():
    assert shell("PYTHONIOENCODING=ascii undertow info model.json") == (0, "")


def python(source):
    command = [sys.executable, "-c", "import os, signal, resource\n" + textwrap.dedent(source)]
    environment = os.environ | {"TMPDIR": os.path.abspath("temporary")}
    return subprocess.run(command, env=environment, timeout=240).returncode


@pytest.mark.parametrize("name", ["TERM", "HUP", "QUIT", "ABRT", "USR1", "ALRM", "XCPU", "RTMIN"])
def test_a_signal_leaves_no_draft(name):
    before = contents()
    source = f"""
        from undertow.files import replacing
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIG{name}, signal.SIG_DFL)
        with replacing("model.json") as draft:
            draft.write_text("half")
            os.kill(os.getpid(), signal.SIG{name})
    """
    assert python(source) == -getattr(signal, f"SIG{name}") and contents() == before


def test_a_terminated_command_leaves_no_database_or_partition():
    Path("panel.csv").write_text("id,y\n1,0\n1,1\n2,4\n")
    Path("old.csv").write_text("good")
    before = contents()
    source = """
        import undertow as ut
        from undertow.cli import main
        from undertow.tables import read

        def terminate(*arguments, **options):
            assert len(os.listdir("temporary")) >= 2
            os.kill(os.getpid(), signal.SIGTERM)

        read.MAX_BYTES, ut.HMM.smooth = 1, terminate
        main("smooth model.json panel.csv --by id -o old.csv".split())
    """
    assert python(source) == -signal.SIGTERM
    assert contents() == before and not os.listdir("temporary")


def test_a_terminated_child_leaves_its_parent_s_files():
    source = """
        from undertow import scratch
        with scratch.temporary() as path:
            if not (child := os.fork()):
                os.kill(os.getpid(), signal.SIGTERM)
            assert os.waitpid(child, 0)[1] == signal.SIGTERM and path.exists()
    """
    assert python(source) == 0


def test_the_program_s_own_handlers_are_left_alone():
    source = """
        import faulthandler
        from undertow import scratch
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as under nohup
        faulthandler.register(signal.SIGUSR1, open(os.devnull, "w"))  # set in C, out of the signal module's sight
        with scratch.temporary() as path:
            os.kill(os.getpid(), signal.SIGHUP)
            os.kill(os.getpid(), signal.SIGUSR1)
            assert path.exists()
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    """
    assert python(source) == 0


def test_temporary_files_are_private():
    with scratch.temporary() as file, scratch.temporary(folder=True) as private:
        assert (file.stat().st_mode | private.stat().st_mode) & 0o077 == 0


@pytest.mark.parametrize("command", ["score model.json data.csv", "sample model.json -n 1000 -o old.csv"])
def test_a_full_temporary_folder_is_named(command):
    Path("old.csv").write_text("good")
    before = contents()
    status, said = shell(f"ulimit -f 1; export TMPDIR=temporary; undertow {command}")
    assert status == 1 and "temporary (TMPDIR sets another): File too large.\n" in said and contents() == before


def test_a_full_output_is_not_blamed_on_the_temporary_folder(capsys):
    os.symlink("/dev/full", "full.csv")
    assert main(["sample", "model.json", "-n", "10000", "-o", "full.csv"]) == 1
    assert capsys.readouterr().err == "undertow: full.csv: No space left on device.\n"
