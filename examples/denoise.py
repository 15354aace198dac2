"""Train a small denoiser, save it, and stream a WAV file through it.

    python examples/denoise.py SPEECH.wav NOISY.wav RESULT.wav

SPEECH.wav is half a minute or more of clean speech, to which training adds hiss. The model sees one spectrum at a time
and gives a gain for each frequency. Training needs torch; streaming does not.
"""

import sys
from pathlib import Path

import numpy as np
import soundfile

import grukit

HOP = 128
WINDOW = np.sin(np.pi * (np.arange(2 * HOP) + 0.5) / (2 * HOP))  # its squares add up to one where frames overlap
BINS = HOP + 1


def features(spectrum):
    return np.log(np.abs(spectrum) + 1e-3).astype(np.float32) / 2 + 1


def spectra(sound):
    """(batch, samples) to (time, batch, bins)."""
    frames = np.lib.stride_tricks.sliding_window_view(sound, 2 * HOP, axis=1)[:, ::HOP]
    return np.fft.rfft(frames * WINDOW).swapaxes(0, 1)


def train(speech, path):
    import torch

    from grukit import nn

    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    net = nn.Sequential(nn.GRU(BINS, 96), torch.nn.Linear(96, BINS), torch.nn.Sigmoid())
    optimiser = torch.optim.Adam(net.parameters(), lr=5e-3)
    excerpts = np.lib.stride_tricks.sliding_window_view(speech, 48 * HOP)
    for _ in range(400):
        voice = excerpts[rng.choice(len(excerpts), 16)] * 10 ** rng.uniform(-0.5, 0.5, (16, 1))
        noisy = spectra(voice + rng.normal(size=voice.shape) * 10 ** rng.uniform(-3, -1, (16, 1)))
        gains, _ = net(torch.from_numpy(features(noisy)))
        error = gains * torch.from_numpy(np.abs(noisy)) - torch.from_numpy(np.abs(spectra(voice)))
        optimiser.zero_grad()
        error.square().mean((0, 2)).log().mean().backward()  # on a scale of decibels, so that quiet excerpts count too
        optimiser.step()
    grukit.save(net, path)


def denoised(model, sound):
    """(samples, channels), hop by hop as a live program would, with one stream for each channel."""
    stream = model.stream(batch=sound.shape[1])
    padded = np.pad(sound, [(HOP, 2 * HOP), (0, 0)]).T
    result = np.zeros_like(padded)
    for start in range(0, len(sound) + HOP, HOP):
        spectrum = np.fft.rfft(padded[:, start : start + 2 * HOP] * WINDOW)
        result[:, start : start + 2 * HOP] += np.fft.irfft(spectrum * stream.step(features(spectrum))) * WINDOW
    return result.T[HOP : HOP + len(sound)]


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    (speech, rate), (noisy, noisy_rate) = (soundfile.read(path, always_2d=True) for path in sys.argv[1:3])
    result = Path(sys.argv[3])
    saved = result.with_suffix(".safetensors")
    if rate != noisy_rate or len(speech) < 48 * HOP or result.exists() or saved.exists():
        sys.exit(f"The speech must be long enough, at the noisy file's sample rate; {result} and {saved} must be new.")
    train(speech.mean(1), saved)
    soundfile.write(result, denoised(grukit.load(saved), noisy), rate)
    print(f"Wrote {result}, and the model {saved}")
