"""Trained models without torch."""

from grukit.runtime.model import Model
from grukit.runtime.sound import SoundStream
from grukit.runtime.stream import Stream

__all__ = ["Model", "SoundStream", "Stream"]
