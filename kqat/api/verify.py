"""The public calls that examine an exported file: `verify` and `inspect`.

The work is done in `kqat.formats`, by the back end that reads the file's format.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from kqat.convert.tasks import tokenized
from kqat.core import PathLike, compat
from kqat.core.data import feeding
from kqat.formats.backends import backend_for, without_decoding
from kqat.formats.deployed.inspection import Inspection
from kqat.formats.litert.detection import decoding_problems
from kqat.formats.verification.report import Report
from kqat.formats.verification.verifier import verify_file
from kqat.layers import Replay


def verify(
    q: compat.Model,
    path: PathLike,
    data: Any,
    *,
    kernels: Sequence[str] | None = None,
    reference: compat.Model | None = None,
) -> Report:
    """Check that a `.tflite` or `.onnx` file computes what the quantized model does.

    The file runs beside `q`, and the two are compared a layer at a time. Each layer's integer
    weights, scales and zero points must equal the trained ones. Each layer of `q` is then given the
    input that the runtime computed. The two outputs must be within one quantization step, or the
    few more that some of the runtime's kernels are known to need.

    To find the layers in the file, `verify` exports `q` again and pairs the tensors by name.
    Another release of kqat may have written other operators for the same model. If such a file does
    not match, the report says so: export it again, or check it with `kqat.compare`.

    Args:
        q: The quantized model.
        path: A file that `kqat.export` wrote.
        data: Inputs, in any form that `model.predict` takes. A few dozen examples are enough.
        kernels: The sets of kernels to run the file on. A `.tflite` file has "xnnpack", "reference"
            and "micro", of which the last two are slow on large models. The default is the first
            two, and also "micro" if the file was written for TFLite Micro and the package
            `tflite-micro` is installed. An ONNX file has "onnxruntime", with fused integer kernels,
            and "reference", with no operator fused. The default is both.
        reference: The float model. If it is given, `.ok` also requires the file to keep that
            model's answers, as `kqat.compare` judges them. Otherwise the answers are compared with
            those of `q` with its rounding turned off. A loss is then only a warning, unless a model
            of 8 or more bits that was only calibrated has fallen to chance level.

    Returns:
        A `Report`, which prints as a table, and has `.ok`, `.to_dict()` and `.to_html(path)`.

    Raises:
        KqatError: If the file cannot be read or run, or its inputs and outputs do not fit `q`.
    """
    replay = Replay(q)
    replay.check_deployable()
    data = tokenized(q, data)
    with without_decoding(path) as network:
        file = backend_for(path).prepare_verification(network, kernels)._replace(path=path)
        if network is path:
            return verify_file(replay, file, data, reference)
        batches = feeding.batches(data, replay.input_ports, "The data")
        first = next(batches)
        again = ((batch,) for batch in itertools.chain([first], batches))
        report = verify_file(replay, file, again, reference)
        report.file_problems += decoding_problems(q, path, network, first)
    return report


def inspect(path: PathLike) -> Inspection:
    """Describe any `.tflite` or `.onnx` file, and time it for up to half a second.

    Args:
        path: The file. It need not come from kqat.

    Returns:
        An `Inspection`, which prints as tables. It has the file's size, operators, tensor types,
        inputs, outputs and latency. It also has each layer's bytes and multiply-accumulates, and
        the working memory (arena) that TFLite Micro needs.

    Raises:
        KqatError: If the file is missing or cannot be read.
    """
    return backend_for(path).inspect(path)
