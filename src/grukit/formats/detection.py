"""Choosing a file's reader from the file's content. Each reader is imported only when it is needed."""

import codecs
import json
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from grukit.errors import ArgumentError, ModelError
from grukit.extras import needs
from grukit.formats import model_file
from grukit.formats.common.file_errors import errors_in, library_errors
from grukit.formats.common.model_reader import ModelReader
from grukit.formats.common.safetensors_file import SafetensorsFile
from grukit.formats.common.size_limits import check_growth, check_size

RUN_MODEL = "model.safetensors"  # the model file in the folder of a training run
_FORMATS = "grukit reads .safetensors, .onnx, .keras, .h5, what torch.save writes, and audio plug-ins' JSON"
_DAMAGED_ARCHIVE = "it is damaged or incomplete ({}): copy or save it again"


@contextmanager
def open_reader(path: Path) -> Iterator[ModelReader]:
    """Errors inside the block get the file's name. The file is closed after it, so that Windows can replace it."""
    with ExitStack() as closing:
        file = _model_of_run(path, closing) if path.is_dir() else path
        if not file.exists():
            raise FileNotFoundError(f"there is no file {path}")
        if not file.is_file():
            raise ArgumentError(f"{path} is a pipe or a device: save the model as a file first")
        with errors_in(file if file.is_relative_to(path) else path):
            yield _reader(file, closing)


def _model_of_run(folder: Path, closing: ExitStack) -> Path:
    """Its model file. Most runs of release 0.1.0 have none, so one is made from their weights, outside the folder."""
    if (folder / RUN_MODEL).is_file():
        return folder / RUN_MODEL
    if reason := _why_no_model(folder):
        raise FileNotFoundError(f"{folder} is a folder with no {RUN_MODEL} in it: {reason}")
    with needs("tasks", "Opening a run that has no model file"):
        from grukit.tasks import Run
    file = Path(closing.enter_context(TemporaryDirectory()), RUN_MODEL)
    file.write_bytes(model_file.encode(Run(folder, "cpu").to_model().graph, "float32"))
    return file


def _why_no_model(folder: Path) -> str | None:
    try:
        task = json.loads((folder / "settings.json").read_bytes())["settings"]["task"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return "give a model file, or the folder of a run"
    if task == "translate":
        return "a run of translate has none, because its beam search is no graph. Use it with `grukit predict`"
    if not (folder / "metrics.json").exists():
        return "the run has not finished. Repeat its `grukit train` with --resume"
    return None


def _reader(path: Path, closing: ExitStack) -> ModelReader:
    with path.open("rb") as file:
        start = file.read(64)
    if start[8:9] == b"{" and (start[4:8] == bytes(4) or path.suffix.lower() == ".safetensors"):
        return _safetensors_reader(path, closing)
    if start[4:8] == b"TFL3":
        raise ModelError(
            "it is a TFLite file, which is not supported: open the Keras model that it was converted from, "
            "or convert it with python -m tf2onnx.convert --tflite FILE --output model.onnx"
        )
    if start.startswith(b"PK\3\4"):
        return _archive_reader(path, closing)
    if start.startswith(b"\x89HDF"):
        return _keras_reader(path, closing)
    if start.startswith(b"\x80"):  # This is a pickle, which torch.save wrote before version 1.6.
        return _torch_reader(path)
    if start.startswith(b"version https://git-lfs"):
        raise ModelError("it is a Git LFS pointer, not the model itself: run git lfs pull")
    if start.removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"{", b"[")):
        from grukit.formats.plugins.json_file import json_reader

        return json_reader(path)
    if start.startswith(b"\x08") or (start and path.suffix.lower() == ".onnx"):  # 8 starts the field ir_version.
        with needs("onnx", "Reading ONNX files"):
            from grukit.formats.onnx.onnx_reader import OnnxReader
        return OnnxReader(path)
    raise ModelError(f"it is {'not a model file of a known format' if start else 'empty'}: {_FORMATS}")


def _safetensors_reader(path: Path, closing: ExitStack) -> ModelReader:
    tensors = SafetensorsFile(path, closing)
    if model_file.DESCRIPTION in tensors.metadata:
        check_size("the file", path.stat().st_size)
        return model_file.ModelFileReader(tensors)
    from grukit.formats.pytorch.state_dict_reader import StateDictReader

    return StateDictReader("PyTorch state dict in safetensors", {"": tensors.names}, lambda _, key: tensors.read(key))


def _archive_reader(path: Path, closing: ExitStack) -> ModelReader:
    with library_errors(_DAMAGED_ARCHIVE):
        archive = closing.enter_context(zipfile.ZipFile(path))
    check_growth("its content", sum(each.file_size for each in archive.infolist()), path.stat().st_size)
    if "config.json" in archive.namelist():
        with library_errors(_DAMAGED_ARCHIVE):
            members = {name: archive.read(name) for name in archive.namelist()}
        return _keras_reader(path, closing, members)
    if not any(name.endswith("/data.pkl") for name in archive.namelist()):
        raise ModelError(f"it is a zip archive with no model in it: {_FORMATS}")
    if any(each.CRC for each in archive.infolist()):  # torch can omit the checksums, and never verifies them itself.
        with library_errors(_DAMAGED_ARCHIVE):
            member = archive.testzip()
        if member:
            raise ModelError(_DAMAGED_ARCHIVE.format(f"the checksum of {member!r:.200} is wrong"))
    return _torch_reader(path)


def _keras_reader(path: Path, closing: ExitStack, members: dict[str, bytes] | None = None) -> ModelReader:
    with needs("keras", "Reading Keras files"):
        from grukit.formats.keras.keras_reader import KerasReader
    return KerasReader(path, closing, members)


def _torch_reader(path: Path) -> ModelReader:
    with needs("torch", "Reading PyTorch checkpoints"):
        from grukit.formats.pytorch.torch_save import TorchSaveFile
    from grukit.formats.pytorch.state_dict_reader import StateDictReader

    file = TorchSaveFile(path)
    return StateDictReader("PyTorch checkpoint", file.groups, file.array, file.unlike_torch)
