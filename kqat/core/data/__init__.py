"""Reading the user's data, for calibration, tuning and verification.

    feeding.py   Turns anything that `model.predict` takes into checked batches of arrays.
    endless.py   Ends a stream of unknown length, for `feeding.py`.
    sampling.py  Keeps a random sample of the examples in bounded memory.

The data sets of the `kqat train` command are in `training/data/`.
"""
