"""The parts of `kqat train`, which trains an image classifier in float and then with quantization.

Only `fit` is public. The other commands of `kqat.cli` reuse the readers of data and models.

A run:

- `run.py`: the run from end to end. Start reading here.
- `settings.py`: every setting, with its flag, its default and its check.
- `networks.py`: the model that the run starts from, and its dtype policy.
- `phase.py`, `objective.py`, `loop.py`: one phase of training, its loss and optimizer, and `fit`.
- `distribution.py`: several devices or machines.
- `evaluation.py`: top-1 and top-5 accuracy.

Images:

- `data/`: a reader for each kind of data set.
- `pipeline.py`, `preprocessing.py`: from stored images to batches of model inputs.
- `pixel_scale.py`, `statistics.py`: inferring from a model how its pixels are scaled.

Files:

- `run_folder.py`, `record.py`: the run's folder, its checkpoints and `run.json`.
- `model_files.py`: opening a saved model without running code from it.
"""

import lazy_loader

# `kqat --help` imports the settings from this package, and must not wait for TensorFlow.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submod_attrs={"loop": ["fit"]})
