"""Sound in a graph: the Fourier transform and mel bands, and models that turn samples into samples."""

from grukit.graph.sound.fourier import WINDOWS, log_mel, mel_power, spectrum, squared_window, waveform
from grukit.graph.sound.sample_models import gives_samples, knobs, lag, missing_hops

__all__ = [
    "WINDOWS",
    "gives_samples",
    "knobs",
    "lag",
    "log_mel",
    "mel_power",
    "missing_hops",
    "spectrum",
    "squared_window",
    "waveform",
]
