"""`lstmc run` on streams that wait, and on sound files."""

import json
import tracemalloc

import numpy as np
import pytest
import soundfile

import lstmc
from lstmc import TensorType
from tests.runtime.test_delayed_streams import X, centred, spectral

SOUND = np.random.default_rng(0).uniform(-0.5, 0.5, (20_001, 2)).astype("float32")


def save(function, *shape):
    lstmc.trace(function, TensorType(shape)).save("model.lir")


@pytest.mark.parametrize("shape", [("B", "T"), (2, "T")], ids=["each channel", "both"])
def test_sound_in_and_sound_out(cli, shape):
    save(spectral, *shape)
    soundfile.write("in.wav", SOUND, 8000, "FLOAT")
    assert cli("run model.lir --backend interpreter --stream T -i in.wav -o out.wav --json").json["delay"] == 16
    found, rate = soundfile.read("out.wav")
    np.testing.assert_allclose(found, spectral(SOUND.T).T, atol=1e-5)
    assert rate == 8000


def test_the_rate_follows_the_model_and_memory_does_not_follow_the_file(cli):
    save(lambda x: 2 * x[::2], "T")
    soundfile.write("in.wav", sound := np.tile(SOUND[:, 0], 200), 8000)
    cli("run model.lir --stream T -i in.wav -o out.flac")
    tracemalloc.start()
    cli("run model.lir --stream T -i in.wav -o out.flac")
    (_, peak), _ = tracemalloc.get_traced_memory(), tracemalloc.stop()
    assert peak < sound.nbytes / 4
    found, rate = soundfile.read("out.flac")
    np.testing.assert_allclose(found, 2 * sound[::2], atol=2e-4)
    assert rate == 4000


def test_what_is_not_sound_is_refused_and_nothing_is_written(cli, tmp_path):
    save(spectral, 2, "T")
    soundfile.write("mono.wav", SOUND[:, 0], 8000)
    soundfile.write("short.wav", SOUND[:4], 8000)
    (tmp_path / "text.wav").write_text("no sound")
    before = set(tmp_path.iterdir())
    for arguments, message in [
        ("--stream T -i mono.wav -o out.wav", "takes 2 channels"),
        ("--stream T -i short.wav -o out.wav", "needs T >= 9"),
        ("--stream T -i text.wav -o out.wav", "not recognised"),
        ("--stream T -i absent.wav -o out.wav", "No such file"),
        ("--stream T -i short.wav -o short.wav", "would overwrite"),
        ("--stream T -i mono.wav -o out.npy", "-o OUT.wav"),
        ("-i mono.wav -o out.wav", "--stream T"),
    ]:
        assert message in " ".join(cli(f"run model.lir --backend interpreter {arguments}", status=2).err.split())
    assert set(tmp_path.iterdir()) == before


def test_empty_and_truncated_files(cli, tmp_path):
    save(lambda x: -x, "T")
    line = "run model.lir --backend interpreter --stream T --json"
    soundfile.write("empty.wav", SOUND[:0], 8000)
    assert cli(f"{line} -i empty.wav -o out.wav").json["samples"] == soundfile.info("out.wav").frames == 0
    cli(f"{line} -i empty.wav -o out.flac", status=2)
    assert not (tmp_path / "out.flac").exists()
    soundfile.write(cut := tmp_path / "cut.mp3", SOUND, 8000)
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size // 2])
    assert cli(f"{line} -i cut.mp3 -o out.wav").json["samples"] == soundfile.info("out.wav").frames < len(SOUND)


@pytest.mark.parametrize("suffix", ["wav", "aiff", "ogg", "mp3"])
def test_a_truncated_file_is_reported(suffix, cli, tmp_path):
    save(lambda x: -x, "T")
    soundfile.write(path := tmp_path / f"in.{suffix}", np.random.default_rng(0).normal(size=40_000) / 9, 8000)
    line = f"run model.lir --backend interpreter --stream T --json -i {path.name} -o out.wav"
    assert not cli(line).json["is_truncated"]
    path.write_bytes(path.read_bytes()[:-3000])
    result = cli(line)
    assert result.json["is_truncated"] and f"'{path.name}' is truncated" in result.err


def test_a_wav_file_from_a_pipe_states_no_length_and_is_whole(cli, tmp_path):
    save(lambda x: -x, "T")
    soundfile.write(path := tmp_path / "in.wav", SOUND, 8000)
    start, name, rest = path.read_bytes().partition(b"data")
    path.write_bytes(start + name + b"\xff" * 4 + rest[4:])
    assert not cli("run model.lir --backend interpreter --stream T --json -i in.wav -o out.wav").json["is_truncated"]


def test_arrays_through_a_delayed_stream_are_joined(cli):
    save(centred, 1, 2, "T")
    for x in (X, np.stack(np.split(X, 8, 2))):
        np.save("x.npy", x)
        cli("run model.lir --backend interpreter --stream T -i x.npy -o y.npy")
        np.testing.assert_allclose(np.load("y.npy"), centred(X), atol=1e-5)
    cli("verify model.lir --stream T")
    cli("compile model.lir --stream T --shape x=1,2,8 --cmake -o model.o")
    assert "at least 2" in cli("compile model.lir --stream T --shape x=1,2,1 -o model.o", status=2).err


def test_loud_sound_is_never_clipped(cli, tmp_path):
    save(lambda x: 4 * x, "T")
    soundfile.write("in.wav", sound := np.concatenate([SOUND / 8, SOUND]), 8000)
    line = "run model.lir --backend interpreter --stream T -i in.wav -o"
    cli(f"{line} out.wav")
    np.testing.assert_allclose(soundfile.read("out.wav")[0], 4 * sound, atol=2e-4)
    assert "would clip" in cli(f"{line} out.flac", status=2).err and not (tmp_path / "out.flac").exists()


def test_sound_must_have_the_rate_that_the_model_states(cli, tmp_path):
    layer = {"type": "dense", "activation": "", "shape": [None, None, 1], "weights": [[[0.5]], [0]]}
    (tmp_path / "m.json").write_text(json.dumps({"in_shape": [None, None, 1], "layers": [layer], "samplerate": 8000}))
    for rate, status in ((8000, 0), (16000, 2)):
        soundfile.write("in.wav", SOUND, rate)
        outcome = cli("run m.json --backend interpreter --stream T -i in.wav -o out.wav", status=status)
    assert "is for 8000 Hz" in outcome.err
