"""Train a small denoiser, save it as a model from samples to samples, and clean a WAV file with it.

    python examples/denoise.py SPEECH.wav NOISY.wav RESULT.wav

SPEECH.wav is half a minute or more of clean speech, to which training adds hiss. The model sees one spectrum at a time
and gives a gain for each frequency. Training needs torch. Afterwards, `grukit predict RESULT.safetensors IN.wav --out
OUT.wav` cleans other files without it.
"""

import sys
from pathlib import Path

import numpy as np
import soundfile
import torch

import grukit

SIZE, HOP = 256, 128
BINS = SIZE // 2 + 1


class Denoiser(torch.nn.Module):
    """From magnitudes to gains, both (time, batch, bins)."""

    def __init__(self):
        super().__init__()
        self.recurrent, self.gains = grukit.nn.GRU(BINS, 96), torch.nn.Linear(96, BINS)

    def forward(self, magnitudes):
        hidden, _ = self.recurrent((magnitudes + 1e-3).log() / 2 + 1)
        return self.gains(hidden).sigmoid()


def magnitudes(sound):
    """(batch, samples) to (time, batch, bins)."""
    spectra = torch.stft(
        torch.tensor(sound).float(), SIZE, HOP, window=torch.hann_window(SIZE).sqrt(), return_complex=True
    )
    return spectra.abs().permute(2, 0, 1)


def trained(speech):
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    net = Denoiser()
    optimiser = torch.optim.Adam(net.parameters(), lr=5e-3)
    excerpts = np.lib.stride_tricks.sliding_window_view(speech, 48 * HOP)
    for _ in range(400):
        voice = excerpts[rng.choice(len(excerpts), 16)] * 10 ** rng.uniform(-0.5, 0.5, (16, 1))
        noisy = magnitudes(voice + rng.normal(size=voice.shape) * 10 ** rng.uniform(-3, -1, (16, 1)))
        error = net(noisy) * noisy - magnitudes(voice)
        optimiser.zero_grad()
        error.square().mean((0, 2)).log().mean().backward()  # on a scale of decibels, so that quiet excerpts count too
        optimiser.step()
    return net


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    (speech, rate), (noisy, noisy_rate) = (soundfile.read(path, always_2d=True) for path in sys.argv[1:3])
    result = Path(sys.argv[3])
    saved = result.with_suffix(".safetensors")
    if len(speech) < 48 * HOP or result.exists() or saved.exists():
        sys.exit(f"The speech must be long enough, and {result} and {saved} must be new.")
    grukit.save(trained(speech.mean(1)), saved, example=torch.ones(10, 1, BINS), time_axis=0)
    denoiser = grukit.load(saved, stft=f"{SIZE},{HOP},sqrt-hann,mask", sample_rate=rate)
    grukit.save(denoiser, saved)
    soundfile.write(result, denoiser.process(noisy, noisy_rate), noisy_rate, "FLOAT")
    print(f"Wrote {result}, and the model {saved}")
