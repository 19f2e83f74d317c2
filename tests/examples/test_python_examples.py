import runpy
import subprocess
import sys
import wave

import numpy as np
import onnxruntime
import pytest

import lstmc
from tests.cases import ROOT, Case

SPEECH, DASK = ROOT / "examples" / "speech_timestamps.py", ROOT / "examples" / "score_with_dask.py"
SERVER = ROOT / "examples" / "serve_many_streams.py"


def run_example(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=300)


def test_speech_timestamps_are_those_that_onnx_runtime_gives():
    case, example = Case("models/silero"), runpy.run_path(SPEECH)
    with wave.open(str(case.folder / "speech.wav")) as recording:
        audio = np.frombuffer(recording.readframes(recording.getnframes()), np.int16) / np.float32(32768)
    session, state, frames = onnxruntime.InferenceSession(case.model), np.zeros((2, 1, 128), np.float32), []
    for window in np.lib.stride_tricks.sliding_window_view(np.pad(audio, (64, 0)), 576)[::512]:
        probability, state = session.run(None, {"input": window[None], "state": state, "sr": np.array(16000)})
        frames.append((512, probability.item()))
    expected = [(start / 16000, end / 16000) for start, end in example["stretches"](frames) if end - start > 4000]

    done = run_example(SPEECH, case.model, case.folder / "speech.wav")
    assert done.returncode == 0, done.stderr
    assert len(expected) > 10
    np.testing.assert_allclose(np.loadtxt(done.stdout.splitlines()), expected, atol=1e-3)


def test_a_short_pause_does_not_end_a_stretch_of_speech():
    probabilities = [0.1, 0.9, 0.1, 0.1, 0.9, 0.4, *[0.1] * 5, 0.6]
    stretches = runpy.run_path(SPEECH)["stretches"]((512, probability) for probability in probabilities)
    assert list(stretches) == [(512, 6 * 512), (11 * 512, 12 * 512)]


def test_speech_timestamps_refuses_another_sample_rate(tmp_path):
    with wave.open(str(tmp_path / "music.wav"), "wb") as recording:
        recording.setparams((1, 2, 44100, 0, "NONE", ""))
    done = run_example(SPEECH, "model.onnx", tmp_path / "music.wav")
    assert done.returncode == 2
    assert "16 kHz" in done.stderr


def test_each_caller_of_the_server_gets_what_a_stream_of_its_own_gives():
    case, example = Case("models/silero"), runpy.run_path(SERVER)
    model, audio = example["compiled"](case.model), np.random.default_rng(0).normal(0, 0.1, 30_000).astype("float32")
    callers = list(example["serve"](example["Server"](model), audio, 150))
    assert len(callers) == 150
    for caller in callers:
        stream = model.stream(carry={"state": "stateN"})
        assert caller.probabilities == [stream.run({"input": x})["output"].item() for x in caller.frames]
    done = run_example(SERVER, case.model, case.folder / "speech.wav", "--callers", "3")
    assert "real-time streams" in done.stdout, done.stderr


def test_beam_search_gives_the_tokens_of_a_plain_search():
    example = runpy.run_path(ROOT / "examples" / "beam_search.py")
    params, end, letters = example["train"](600), example["END"], example["LETTERS"]
    beams = [(0.0, [], np.zeros(example["HIDDEN"]))]
    while any(tokens[-1:] != [end] for _, tokens, _ in beams):
        candidates = []
        for score, tokens, h in beams:
            if tokens[-1:] == [end]:
                candidates.append((score, tokens, h))
                continue
            gate, new = np.split(params["embed"][tokens[-1] if tokens else end] + h @ params["recur"], 2)
            h = h + (np.tanh(new) - h) / (1 + np.exp(-gate))
            scores = h @ params["out"]
            scores -= np.log(np.exp(scores).sum())
            candidates += [(score + gain, [*tokens, token], h) for token, gain in enumerate(scores)]
        beams = sorted(candidates, key=lambda beam: -beam[0])[: example["BEAMS"]]
    for search in (lstmc.jit(lambda: example["search"](params)), lambda: example["search"](params)):
        for found, score, (right_score, right, _) in zip(*search(), beams, strict=True):
            assert found[: len(right)].tolist() == right and score == pytest.approx(right_score, abs=1e-4)
            assert "".join(letters[token] for token in right) in example["TEXT"]


def test_two_dask_workers_give_the_interpreters_scores():
    distributed = pytest.importorskip("dask.distributed")
    example = runpy.run_path(DASK)
    model, sequences = example["make_model"](), example["make_sequences"](120)
    with example["local_cluster"]() as cluster, distributed.Client(cluster) as client:
        scores = example["score_all"](client, model, sequences)
        tasks = client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert len(tasks) == 2
    assert all(address.startswith("tcp://127.0.0.1:") and count for address, count in tasks.items())
    interpreter = lstmc.compile(model.module, backend="interpreter")
    assert len(scores) == len(sequences)
    np.testing.assert_allclose(scores[::10], example["score_chunk"](sequences[::10], interpreter), atol=1e-5)
