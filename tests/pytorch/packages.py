"""Models from other people's packages, unmodified, under `lstmc.torch.accelerate`. `.ci/packages` runs this.

Each must give the loss and the gradients of a twin that runs in PyTorch. The times of their training steps are printed.
"""

import argparse
import itertools
import statistics
import sys
import time
import warnings
from unittest import mock

import torch
from torch import nn

import lstmc.torch

MODELS, RUNS = {}, {}


def model(build):
    """`build(T)` gives a module, a function from it to a loss over about T steps, and perhaps the methods to cover."""
    MODELS[build.__name__] = build


def whole_run(train):
    """`train(prepare)` builds a model, passes it through `prepare`, and trains it."""
    RUNS[train.__name__] = train


def squared(*args, pick=lambda y: y):
    return lambda module: pick(module(*args)).square().mean()


def first(results):
    return results[0]


@model
def snntorch_leaky(T):
    import snntorch

    class Spiking(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc1, self.fc2 = nn.Linear(32, 64), nn.Linear(64, 10)
            self.lif1, self.lif2 = snntorch.Leaky(beta=0.9), snntorch.Leaky(beta=0.9)

        def forward(self, xs):
            mem1, mem2, record = self.lif1.init_leaky(), self.lif2.init_leaky(), []
            for x in xs:
                spikes, mem1 = self.lif1(self.fc1(x), mem1)
                spikes, mem2 = self.lif2(self.fc2(spikes), mem2)
                record.append(mem2)
            return torch.stack(record)

    return Spiking(), squared(torch.rand(T, 16, 32))


def mamba(T, **options):
    from mambapy.mamba import Mamba, MambaConfig

    return Mamba(MambaConfig(d_model=16, n_layers=1, **options)), squared(torch.randn(4, T * 32 // 25, 16))


@model
def mambapy_sequential(T):
    return mamba(T, pscan=False)


@model
def mambapy_parallel(T):
    return mamba(T)


@model
def xlstm_slstm(T):
    from xlstm import sLSTMLayer, sLSTMLayerConfig

    layer = sLSTMLayer(sLSTMLayerConfig(embedding_dim=32, num_heads=4, backend="vanilla", dtype="float32"))
    layer.reset_parameters()
    return layer, squared(torch.randn(8, T, 32))


@model
def xlstm_mlstm(T):
    from xlstm import mLSTMLayer, mLSTMLayerConfig

    return mLSTMLayer(mLSTMLayerConfig(embedding_dim=32, context_length=T)), squared(torch.randn(8, T, 32))


@model
def speechbrain_ligru(T):
    from speechbrain.nnet.RNN import LiGRU

    x = torch.randn(8, T, 20)
    return LiGRU(32, x.shape), squared(x, pick=first)


@model
def speechbrain_lstm(T):
    from speechbrain.nnet.RNN import LSTM

    x = torch.randn(8, T, 20)
    return LSTM(32, x.shape, bidirectional=True), squared(x, None, torch.linspace(0.3, 1, 8), pick=first)


def forecaster(name, T, **options):
    import pandas as pd
    import pytorch_forecasting

    steps = torch.arange(8 * T)
    frame = pd.DataFrame({"time": steps // 4, "series": (steps % 4).numpy().astype(str), "y": steps.sin()})
    lengths = {"max_encoder_length": T - 14, "max_prediction_length": 12}
    data = pytorch_forecasting.TimeSeriesDataSet(
        frame, "time", "y", ["series"], time_varying_unknown_reals=["y"], add_relative_time_idx=True, **lengths
    )
    x, (y, _) = next(iter(data.to_dataloader(batch_size=16)))
    network = getattr(pytorch_forecasting, name).from_dataset(data, dropout=0.0, **options)
    return network, lambda module: module.loss.loss(module(dict(x))["prediction"], y).mean()


@model
def pytorch_forecasting_deepar(T):
    return forecaster("DeepAR", T, hidden_size=32)


@model
def pytorch_forecasting_tft(T):
    return forecaster("TemporalFusionTransformer", T)


def neuralforecast(name, T=50, **options):
    # Ray serves only the search for hyperparameters.
    stubs = ("", ".tune", ".tune.integration.pytorch_lightning", ".tune.search.basic_variant")
    sys.modules.update({f"ray{name}": mock.MagicMock() for name in stubs})
    from neuralforecast import models

    return getattr(models, name)(h=12, input_size=T - 2, encoder_hidden_size=32, decoder_hidden_size=32, **options)


def windows(T):
    batch = {"insample_y": torch.randn(32, T - 2, 1), "insample_mask": torch.ones(32, T - 2, 1)}
    return batch | dict.fromkeys(("futr_exog", "hist_exog", "stat_exog"))


@model
def neuralforecast_lstm(T):
    return neuralforecast("LSTM", T), squared(windows(T))


@model
def neuralforecast_dilated(T):
    return neuralforecast("DilatedRNN", T), squared(windows(T))


def recurrent_ppo():
    from sb3_contrib import RecurrentPPO

    return RecurrentPPO("MlpLstmPolicy", "CartPole-v1", policy_kwargs={"lstm_hidden_size": 32}, seed=0, device="cpu")


@model
def sb3_recurrent_policy(T):
    from sb3_contrib.common.recurrent.type_aliases import RNNStates

    rows = 4 * (T * 16 // 25)
    state, starts = (torch.randn(1, 4, 32), torch.randn(1, 4, 32)), (torch.rand(rows) < 0.05).float()
    batch = torch.randn(rows, 4), torch.randint(2, (rows,)), RNNStates(state, state), starts

    def loss(policy):
        return sum(x.square().mean() for x in policy.evaluate_actions(*batch))

    return recurrent_ppo().policy, loss, ["_process_sequence"]


@model
def gluonts_deepar(T):
    from gluonts.torch.model.deepar import DeepARModel

    module = DeepARModel("h", T // 2 - 1, 12, lags_seq=[1, 2, 24], dropout_rate=0.0)
    batch = {
        name: torch.rand_like(x) if x.is_floating_point() else x
        for name, x in module.describe_inputs(16).zeros().items()
    }
    batch |= {"past_observed_values": torch.ones_like(batch["past_target"])}
    batch |= {"future_target": torch.rand(16, 12), "future_observed_values": torch.ones(16, 12)}
    return module, lambda module: module.loss(**batch).mean(), ["loss"]


@model
def torchaudio_deepspeech(T):
    from torchaudio.models import DeepSpeech

    return DeepSpeech(20, 32), squared(torch.randn(4, 1, T, 20))


@model
def torchaudio_wavernn(T):
    from torchaudio.models import WaveRNN

    module = WaveRNN([2, 2], 16, 4, n_res_block=1, n_rnn=32, n_fc=32, n_freq=8, n_hidden=8, n_output=8)
    frames = T * 8 // 25
    return module, squared(torch.randn(4, 1, 4 * frames), torch.randn(4, 1, 8, frames + 4))


@model
def torchaudio_rnnt_predictor(T):
    from torchaudio.models.rnnt import _Predictor

    module = _Predictor(30, 32, 32, 1, 32, lstm_layer_norm=True)
    return module, squared(torch.randint(30, (8, T * 4 // 5)), torch.full((8,), T * 4 // 5), pick=first)


@whole_run
def neuralforecast_under_lightning(prepare):
    import pandas as pd

    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    network = prepare(neuralforecast("GRU", max_steps=600, windows_batch_size=32, **quiet))
    from neuralforecast import NeuralForecast

    steps = torch.arange(1000)
    forecast = NeuralForecast([network], freq=1)
    forecast.fit(pd.DataFrame({"unique_id": steps // 250, "ds": steps % 250, "y": (steps / 5).sin()}))
    assert forecast.predict()["GRU"].notna().all()
    return forecast.models[0]


@whole_run
def sb3_recurrent_ppo(prepare):
    agent = recurrent_ppo()
    prepare(agent.policy, methods=["_process_sequence"])
    return agent.learn(4096).policy


@whole_run
def speechbrain_ligru_on_many_lengths(prepare):
    from speechbrain.nnet.RNN import LiGRU

    network = prepare(LiGRU(32, (8, 50, 20)))
    optimizer = torch.optim.SGD(network.parameters(), 1e-3)
    for length in torch.randint(50, 200, (3000,), generator=torch.Generator().manual_seed(0)).tolist():
        optimizer.zero_grad()
        network(torch.randn(8, length, 20))[0].square().mean().backward()
        optimizer.step()
    return network


def step(module, loss):
    module.zero_grad()
    start = time.process_time()
    (value := loss(module)).backward()
    return time.process_time() - start, value.detach(), [x.grad for x in module.parameters() if x.grad is not None]


def check(name, T):
    """Gives the speed-up of a step, and the number of steps that win back the compilation."""
    (module, loss, *methods), (twin, *_) = (torch.manual_seed(0) and MODELS[name](T) for _ in range(2))
    times = []
    lstmc.torch.accelerate(module, methods=methods[0] if methods else ())
    for _ in range(8):
        (ours, *found), (_, *expected) = step(module, loss), step(twin, loss)
        largest = max(float(x.abs().max()) for x in expected[1])
        torch.testing.assert_close(found[0], expected[0], rtol=1e-4, atol=1e-6)
        torch.testing.assert_close(found[1], expected[1], rtol=0, atol=2e-4 * largest)
        times.append(ours)
    # In turns of several steps, as each would otherwise start with the other's contents in the caches.
    turns = [[[step(x, loss)[0] for _ in range(8)] for x in (module, twin)] for _ in range(3)]
    ours, theirs = (statistics.median(itertools.chain(*own)) for own in zip(*turns, strict=True))
    times += itertools.chain(*(own for own, _ in turns))
    compiling = sum(times) - len(times) * ours
    print(f"{name}: {theirs * 1e3:.1f} ms to {ours * 1e3:.1f} ms, {theirs / ours:.2f}x, after {compiling:.1f} s")
    print(lstmc.torch.explain(module), end="\n\n", flush=True)
    return theirs / ours, compiling / max(theirs - ours, 1e-9)


def time_run(name):
    """The accelerated run comes first, so it is the one that pays for what the trainer imports."""
    start, trained = time.process_time(), RUNS[name](lstmc.torch.accelerate)
    middle, _ = time.process_time(), RUNS[name](lambda module, **options: module)
    print(f"{name}: {time.process_time() - middle:.1f} s in PyTorch, and {middle - start:.1f} s with compilation")
    print(lstmc.torch.explain(trained), end="\n\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*MODELS, *RUNS])
    parser.add_argument("--length", type=int, default=50, help="about how many steps each sequence has")
    names = (options := parser.parse_args()).names
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if figures := [check(name, options.length) for name in names if name not in RUNS]:
        gains, steps = zip(*figures, strict=True)
        print(f"geometric mean {statistics.geometric_mean(gains):.2f}x, least {min(gains):.2f}x")
        print(f"median steps to win back the compilation: {statistics.median(steps):.0f}")
    for name in filter(RUNS.__contains__, names):
        time_run(name)
