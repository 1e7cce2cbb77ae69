"""Writing, reading, running and verifying `.tflite` files, for LiteRT and for TFLite Micro.

kqat writes the flatbuffer itself. `kqat/export_tflite.py` drives these stages:

- `writing.py` makes a file's bytes. It calls `lowering.py`, and then `arithmetic_limits.py`.
- `lowering.py` turns each layer into LiteRT's operators, with the functions in `lowerings/`.
- `operators.py` has a row for each of LiteRT's operators, and `versions.py` their versions.
- `targets.py` says what each device runs, and which workarounds it needs.
- `decoding/` gives a language model's file its cache, and `detection.py` a detector's its boxes.
- `smoke_tests.py` runs the file once before the user gets it.
- `firmware/` turns a file into C source.

These modules work on any file, whoever wrote it:

- `flatbuffer.py` converts between bytes and a `File`. `compression.py` packs narrow kernels.
- `footprint.py`, `arena.py` and `releases.py` work out a file's bytes, work, memory and oldest
  runtime.
- `running/` runs a file.
- `inspection.py`, `verification.py`, `signature_probes.py` and `output_layouts.py` serve
  `kqat.inspect`, `kqat.verify` and `kqat.compare`.
"""
