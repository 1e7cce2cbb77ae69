"""`kqat.TFLiteModel`: a `.tflite` file that takes and gives real values, as a Keras model does."""

from kqat.core.files import PathLike
from kqat.formats.deployed.running import FileModel
from kqat.formats.litert import flatbuffer
from kqat.formats.litert.running.interpreter import litert_runs


class TFLiteModel(FileModel):
    """Any `.tflite` file, run by LiteRT.

    A streaming file takes whole clips here, and runs each a frame at a time from zero states. If
    its model was stateful, the examples of one `predict` follow each other as they do in Keras.

    Args:
        path: The file.
        kernels: "xnnpack", which phones and servers use, or "reference", whose arithmetic is that
            of microcontrollers.
        threads: How many threads the interpreter may use.
    """

    def __init__(
        self, path: PathLike, kernels: str = "xnnpack", threads: int | None = None
    ) -> None:
        file, content = flatbuffer.read(path)
        super().__init__(file, litert_runs(path, content, kernels, threads))
