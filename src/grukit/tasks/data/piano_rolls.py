"""Piano rolls, as (steps, 88) arrays of booleans: read from MIDI, JSON and MATLAB files, and written as MIDI."""

import io
import json
import zlib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mido
import numpy as np
import scipy.io
from mido.midifiles.meta import MetaSpec_sequencer_specific, add_meta_spec

from grukit.errors import DataError
from grukit.tasks.data.messages import tell_user
from grukit.tasks.data.sources import find_files, read_text, unpack
from grukit.tasks.data.splits import NO_PART, part_named
from grukit.tasks.settings import InMemory, Source

KEYS, LOWEST_NOTE = 88, 21
MAX_STEPS = 1_000_000  # of one piece, which is a day of sixteenth notes; a damaged time in a MIDI file exceeds it
MIDI_SUFFIXES = (".mid", ".midi")
DRUM_CHANNEL = 9
GRIDS = (1, 2, 3, 4, 6)  # steps per beat
FREE_GRID = 4  # for music that keeps to no grid


@dataclass(frozen=True)
class MidiNotes:
    """The notes of a MIDI file, before they are put on a grid."""

    path: Path
    notes: np.ndarray  # (notes, 3): start and end in beats, and pitch

    def roll(self, steps_per_beat: int) -> np.ndarray:
        times = np.rint(self.notes[:, :2] * steps_per_beat)
        times[:, 1] = np.maximum(times[:, 1], times[:, 0] + 1)
        if times.max() > MAX_STEPS:
            raise DataError(f"{self.path} is {times.max():,.0f} steps long, and the limit is {MAX_STEPS:,}.")
        roll = np.zeros((int(times.max()), KEYS), bool)
        for (start, end), pitch in zip(times.astype(int).tolist(), self.notes[:, 2].astype(int).tolist(), strict=True):
            roll[start:end, pitch - LOWEST_NOTE] = True
        return roll


Piece = np.ndarray | MidiNotes


def read_pieces(source: Source) -> dict[str, list[Piece]]:
    """The pieces of a file or folder, under the parts that it names ("train", "valid", "test") or else under ""."""
    if isinstance(source, InMemory):
        named = source.content if isinstance(source.content, dict) else {NO_PART: source.content}
        return {
            part_named(name): [_array_roll(np.asarray(roll), f"{source}, piece {n}") for n, roll in enumerate(rolls, 1)]
            for name, rolls in named.items()
        }
    path = unpack(Path(source))
    if path.is_dir():
        parts = _read_folder(path)
    elif path.suffix.lower() in MIDI_SUFFIXES:
        parts = {NO_PART: _read_midi(path)}
    elif path.suffix.lower() == ".mat":
        parts = _read_matlab(path)
    elif path.name.lower().endswith((".json", ".json.gz")):
        parts = _read_json(path)
    else:
        raise DataError(f"{path}: music is read from .mid, .json and .mat files, and from folders of MIDI files.")
    if not any(parts.values()):
        raise DataError(f"{path} holds no music: no MIDI notes, and no piano roll of {KEYS} keys.")
    return {name: pieces for name, pieces in parts.items() if pieces}


def fitting_grid(pieces: list[Piece]) -> int | None:
    """The fewest steps per beat on which nearly all notes start. None where no piece comes from MIDI."""
    starts = [piece.notes[:, 0] for piece in pieces if isinstance(piece, MidiNotes)]
    if not starts:
        return None
    beats = np.concatenate(starts)
    fits = (grid for grid in GRIDS if np.mean(np.abs(beats - np.rint(beats * grid) / grid) < 1 / 32) >= 0.95)
    return next(fits, FREE_GRID)


def midi_bytes(roll: np.ndarray, steps_per_beat: int) -> bytes:
    """Write a piano roll as a MIDI file. A key that is down in successive steps becomes one note."""
    ticks_per_step, track, previous = 120, mido.MidiTrack(), 0
    changes = np.diff(roll.astype(np.int8), axis=0, prepend=0, append=0)
    for step, key in np.argwhere(changes).tolist():
        kind = "note_on" if changes[step, key] > 0 else "note_off"
        track.append(mido.Message(kind, note=key + LOWEST_NOTE, velocity=72, time=(step - previous) * ticks_per_step))
        previous = step
    track.append(mido.MetaMessage("end_of_track", time=(len(roll) - previous) * ticks_per_step))
    content = io.BytesIO()
    mido.MidiFile(type=0, ticks_per_beat=ticks_per_step * steps_per_beat, tracks=[track]).save(file=content)
    return content.getvalue()


def _read_folder(path: Path) -> dict[str, list[Piece]]:
    parts: dict[str, list[Piece]] = defaultdict(list)
    for file in find_files(path, lambda name: name.endswith(MIDI_SUFFIXES), "MIDI"):
        top, *below = file.relative_to(path).parts
        parts[part_named(top) if below else NO_PART] += _read_midi(file)
    return parts


def _known_chunks(content: bytes) -> bytes:
    """The header and the tracks. The standard has readers skip any other chunk, which mido does not."""
    chunks: list[bytes] = []
    start = max(0, content.find(b"MThd", 0, 256))  # RIFF and MacBinary put a wrapper first
    while start < len(content):
        end = start + 8 + int.from_bytes(content[start + 4 : start + 8])
        if not chunks or content.startswith(b"MTrk", start):
            chunks.append(content[start:end])
        start = end
    header, tracks = b"".join(chunks[:1]), chunks[1:]
    if start == len(content) and len(header) >= 14 and content.count(b"MTrk") == len(tracks):
        skipped = sum(map(len, chunks)) < len(content)  # some programs count such chunks as tracks
        header = header[:10] + min(len(tracks), 2**15 - 1).to_bytes(2) + header[12:] if skipped else header
    return b"".join([header, *tracks])


def _parse_midi(path: Path) -> mido.MidiFile:
    content = io.BytesIO(_known_chunks(path.read_bytes()))
    try:
        return mido.MidiFile(file=content, clip=True)
    except (OSError, EOFError, ValueError, LookupError, mido.KeySignatureError) as error:
        raise DataError(f"{path} is damaged, or is not a MIDI file: {str(error) or 'it ends too soon'}.") from error


def _register_meta_event(type_byte: int) -> None:
    """Have mido read this type of meta event as plain bytes."""
    spec = {"type": f"meta_{type_byte}", "type_byte": type_byte}
    add_meta_spec(type("MetaSpec_bytes", (MetaSpec_sequencer_specific,), spec))


def _read_midi(path: Path) -> list[Piece]:
    midi = _parse_midi(path)
    # mido drops the delay before a meta event that it does not know, which would move every later note of the track.
    if unknown := {event.type_byte for track in midi.tracks for event in track if event.type == "unknown_meta"}:
        for type_byte in unknown:
            _register_meta_event(type_byte)
        midi = _parse_midi(path)
    if midi.ticks_per_beat <= 0:
        raise DataError(f"{path} counts time in film frames and has no beats. Save it with ticks per beat.")
    notes = np.array([found for track in midi.tracks for found in _track_notes(track)], float).reshape(-1, 4)
    playable = (notes[:, 3] != DRUM_CHANNEL) & (notes[:, 2] >= LOWEST_NOTE) & (notes[:, 2] < LOWEST_NOTE + KEYS)
    if not playable.any():
        tell_user(f"{path}: left out, because it has no notes for a piano.")
        return []
    if not playable.all():
        tell_user(f"{path}: left out {np.sum(~playable):,} note(s) of drums or beyond the piano's keys.")
    return [MidiNotes(path, notes[playable, :3] / (midi.ticks_per_beat, midi.ticks_per_beat, 1))]


def _track_notes(track: mido.MidiTrack) -> list[tuple[int, int, int, int]]:
    """Each note's start and end in ticks, its pitch and its channel. A note never released ends with the track."""
    notes, tick = [], 0
    sounding: dict[tuple[int, int], list[int]] = defaultdict(list)
    for message in track:
        tick += message.time
        if message.type in ("note_on", "note_off"):
            starts = sounding[message.note, message.channel]
            if message.type == "note_on" and message.velocity:
                starts.append(tick)
            elif starts:
                notes.append((starts.pop(0), tick, message.note, message.channel))
    return notes + [(start, tick, *key) for key, starts in sounding.items() for start in starts]


def _read_json(path: Path) -> dict[str, list[Piece]]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise DataError(f"{path}, line {error.lineno}: this is not JSON ({error.msg}).") from error
    except RecursionError:
        raise DataError(f"{path} is nested far too deeply to hold piano rolls.") from None
    parts: dict[str, list[Piece]] = defaultdict(list)
    for name, pieces in content.items() if isinstance(content, dict) else [("", content)]:
        where = f"{path}, {name}" if name else str(path)
        if not isinstance(pieces, list) or not all(isinstance(piece, list) for piece in pieces):
            raise DataError(f"{where}: expected a list of pieces, each a list of steps, each a list of MIDI notes.")
        if any(not isinstance(piece[0], list) for piece in pieces if piece):  # one piece, not a list of them
            pieces = [pieces]
        parts[part_named(name)] += [_json_roll(piece, f"{where}, piece {n}") for n, piece in enumerate(pieces, 1)]
    return parts


def _json_roll(steps: list[Any], where: str) -> np.ndarray:
    """Make a piano roll from steps that each list their MIDI notes, or have a 0 or 1 for every key."""
    if len(steps) > MAX_STEPS:
        raise DataError(f"{where} is {len(steps):,} steps long, and the limit is {MAX_STEPS:,}.")
    roll = np.zeros((len(steps), KEYS), bool)
    for number, step in enumerate(steps):
        if not isinstance(step, list):
            raise DataError(f"{where}, step {number + 1}: expected a list of MIDI notes, not {str(step)[:40]}.")
        if len(step) == KEYS and all(value in (0, 1) for value in step):
            roll[number] = step
            continue
        for pitch in step:
            if pitch not in range(LOWEST_NOTE, LOWEST_NOTE + KEYS):
                raise DataError(
                    f"{where}, step {number + 1}: {repr(pitch)[:40]} is not a piano key. MIDI notes are whole numbers "
                    f"from {LOWEST_NOTE} to {LOWEST_NOTE + KEYS - 1}."
                )
            roll[number, int(pitch) - LOWEST_NOTE] = True
    return roll


def _read_matlab(path: Path) -> dict[str, list[Piece]]:
    content = io.BytesIO(path.read_bytes())
    try:
        variables = scipy.io.loadmat(content)
    except NotImplementedError:
        raise DataError(f"{path} has MATLAB's version 7.3 format. Save it with save(..., '-v7').") from None
    except (ValueError, TypeError, IndexError, OSError, zlib.error, scipy.io.matlab.MatReadError) as error:
        raise DataError(f"{path} is damaged, or is not a MATLAB file: {error}.") from error
    parts: dict[str, list[Piece]] = defaultdict(list)
    for name, value in variables.items():
        if not name.startswith("__"):
            several = isinstance(value, np.ndarray) and (value.dtype == object or value.ndim == 3)
            arrays = (value.ravel() if value.dtype == object else value) if several else [value]
            parts[part_named(name)] += [
                _array_roll(array, f"{path}, {name}, piece {n}") for n, array in enumerate(arrays, 1)
            ]
    return parts


def _array_roll(array: Any, where: str) -> np.ndarray:
    if array.ndim != 2 or KEYS not in array.shape or array.dtype.kind not in "biuf" or max(array.shape) > MAX_STEPS:
        raise DataError(f"{where}: expected numbers of shape (steps, {KEYS}), not {array.dtype} of {array.shape}.")
    array = array if isinstance(array, np.ndarray) else array.toarray()
    if not (array >= 0).all():
        raise DataError(f"{where} has negative or missing values. A key is up at 0 and down above it.")
    return np.ascontiguousarray(array if array.shape[1] == KEYS else array.T) > 0
