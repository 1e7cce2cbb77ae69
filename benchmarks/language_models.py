"""Small language models: kqat's files beside those of three other tools, in one run.

    python benchmarks/language_models.py NAME DATA --cache DIR [--only PATTERN ...] [--steps N]

DATA holds WikiText-2's valid.txt.xz and test.txt.xz. Files and their quality are kept in DIR, so a
second run only times them. It needs the extra `hub`, `tokenizers<1`, `ai-edge-quantizer`, `gguf`,
and llama.cpp's programs on the path.

Texts are scored as `llama-perplexity` does: in runs of 256 tokens, by the second half of each.
"""

import argparse
import fnmatch
import functools
import json
import lzma
import re
import resource
import statistics
import subprocess
import time
from collections import defaultdict
from pathlib import Path

import keras_hub
import llama_peers
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from huggingface_hub import hf_hub_download
from scipy.special import log_softmax
from tokenizers import Tokenizer

import kqat
from kqat.core.tables import table

MODELS = {  # each with the megabytes that kqat gets, at about 8 and 4 bits
    "smollm2": ("HuggingFaceTB/SmolLM2-135M", (140, 90)),
    "smollm2-360m": ("HuggingFaceTB/SmolLM2-360M", (230,)),
    "distilgpt2": ("distilbert/distilgpt2", (85, 65)),
}
CONTEXT, PROMPT, SCORED_FROM = 256, 64, 128
TESTED, TURNS, TOKENS_A_TURN = 12, 9, 16


def run(*command):
    return subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True
    ).stdout


def losses_of(log_probabilities, ids):
    return -np.take_along_axis(log_probabilities, ids[SCORED_FROM + 1 :, None], 1)


class Subject:
    """A pretrained model and its texts. `contenders` says how to write each file."""

    def __init__(self, name, data, folder):
        self.name, self.data, self.folder = name, data, folder
        self.repo, self.budgets = MODELS[name]
        self.tokenizer = Tokenizer.from_file(hf_hub_download(self.repo, "tokenizer.json"))
        lines = [line for line in self.text("test").splitlines() if len(line) > 400]
        sample = "\n".join(lines[:: len(lines) // (4 * TESTED)])
        (folder / "test.txt").write_text(sample, "utf-8")
        self.tested = self.runs(sample)[:TESTED]

    def text(self, split):
        return lzma.decompress((self.data / f"{split}.txt.xz").read_bytes()).decode()

    def runs(self, text):
        ids = np.int32(self.tokenizer.encode(text).ids)
        return ids[: len(ids) // CONTEXT * CONTEXT].reshape(-1, CONTEXT)

    @functools.cached_property
    def model(self):
        tasks = keras_hub.models.CausalLM
        return tasks.from_preset(f"hf://{self.repo}", dtype="float32", preprocessor=None)

    def contenders(self, steps):
        bind = functools.partial
        found = {f"kqat, {mb} MB.tflite": bind(self.ours, mb, 0) for mb in self.budgets}
        if steps:
            least = self.budgets[-1]
            found[f"kqat, {least} MB, {steps} steps.tflite"] = bind(self.ours, least, steps)
        if self.name != "smollm2":
            return found
        converter = bind(llama_peers.write_tflite, self.repo, CONTEXT)
        return {
            "float.tflite": bind(converter, optimizes=False),
            **found,
            "the converter, dynamic range.tflite": bind(converter, optimizes=True),
            "ai-edge-quantizer, blocks.tflite": bind(self.edge, "dynamic_wi4b32_afp32"),
            "float.gguf": bind(llama_peers.write_gguf, self.repo),
            "Q8_0.gguf": self.gguf,
            "Q4_0.gguf": self.gguf,
        }

    def ours(self, megabytes, steps, path):
        text = np.int32(self.tokenizer.encode(self.text("valid")).ids)
        starts = np.linspace(0, len(text) - CONTEXT, 512 if steps else 64, dtype=int)
        ids = text[starts[:, None] + np.arange(CONTEXT)]
        texts = {"token_ids": ids, "padding_mask": np.ones_like(ids)}
        options = {"max_bytes": megabytes * 10**6, "steps": steps, "verbose": True}
        q = kqat.auto_quantize(self.model, texts, target="cpu", **options)
        kqat.export(q, path, context=CONTEXT)

    def edge(self, recipe_name, path):
        from ai_edge_quantizer import quantizer, recipe

        tool = quantizer.Quantizer(str(self.folder / "float.tflite"))
        tool.load_quantization_recipe(getattr(recipe, recipe_name)())
        path.write_bytes(tool.quantize().quantized_model)

    def gguf(self, path):
        run("llama-quantize", self.folder / "float.gguf", path, path.stem)

    def exact(self, ids):
        """The float model's log-probabilities for the scored part of a run."""
        inputs = {"token_ids": ids[None], "padding_mask": np.ones_like(ids[None])}
        return log_softmax(self.model(inputs)[0, SCORED_FROM:-1], -1)

    def float_perplexity(self):
        return np.exp(np.mean([losses_of(self.exact(ids), ids) for ids in self.tested]))

    def tflite_quality(self, path):
        """The mean KL divergence from the float model, and the perplexity."""
        file, divergences, losses = Decoder(path), [], []
        for ids in self.tested:
            exact, found = self.exact(ids), log_softmax(file.logits(ids[:-1]), -1)
            divergences.append(np.sum(np.exp(exact) * (exact - found), -1))
            losses.append(losses_of(found, ids))
        return float(np.mean(divergences)), float(np.exp(np.mean(losses)))

    def gguf_quality(self, path):
        """The figures of `tflite_quality`, against llama.cpp's float file."""
        options = "-c", CONTEXT, "--chunks", TESTED, "--no-escape", "-f", self.folder / "test.txt"
        score = functools.partial(run, "llama-perplexity", *options, "--kl-divergence-base")
        if not (logits := self.folder / "float.logits").exists():
            score(logits, "-m", self.folder / "float.gguf")
        report = score(logits, "-m", path, "--kl-divergence")
        labels = r"Mean +KLD", r"Mean PPL\(Q\)"
        return [float(re.search(rf"{label} *: *(\S+)", report)[1]) for label in labels]


class Decoder:
    """A `.tflite` file in the plain interpreter on one thread, with the seconds of its calls."""

    def __init__(self, path):
        self.interpreter = Interpreter(str(path), num_threads=1)
        names = {1: "decode", PROMPT: f"prefill_{PROMPT}"}
        self.calls = {n: self.interpreter.get_signature_runner(name) for n, name in names.items()}
        self.seconds = defaultdict(list)

    def logits(self, ids):
        """Feed a text, and return the logits from position `SCORED_FROM` on."""
        ports = self.calls[1].get_input_details()
        caches = {name: np.zeros(x["shape"], "f") for name, x in ports.items() if "cache" in name}
        found, start = [], 0
        while start < len(ids):
            count = PROMPT if start < SCORED_FROM else 1
            positions, began = np.int32(range(start, start + count)), time.perf_counter()
            caches = self.calls[count](tokens=ids[None, positions], input_pos=positions, **caches)
            self.seconds[count].append(time.perf_counter() - began)
            found += [caches.pop("logits").ravel()] if count == 1 else []
            start += count
        return np.array(found)


def speeds(paths, ids):
    """Each file's median tokens a second, in decoding and on a prompt. The files take turns."""
    files = {path: Decoder(path) for path in paths if path.suffix == ".tflite"}
    seconds = {path: files[path].seconds if path in files else defaultdict(list) for path in paths}
    sizes = "-p", PROMPT, "-n", TOKENS_A_TURN, "-d", SCORED_FROM
    for path in paths * TURNS:
        if path in files:
            files[path].logits(ids[: SCORED_FROM + TOKENS_A_TURN])
            continue
        report = run("llama-bench", "-m", path, "-t", 1, "-r", 2, *sizes, "-o", "json")
        for test in json.loads(report):
            count = test["n_prompt"] or 1
            seconds[path][count] += [count / speed for speed in test["samples_ts"]]
    return [[n / statistics.median(seconds[path][n]) for n in (1, PROMPT)] for path in paths]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--only", nargs="+", default=["*"], help="the files to compare")
    parser.add_argument("--steps", type=int, default=0, help="add a file that is trained so long")
    args = parser.parse_args()
    (folder := args.cache / args.name).mkdir(parents=True, exist_ok=True)
    subject, qualities = Subject(args.name, args.data, folder), {}
    for name, write in subject.contenders(args.steps).items():
        if not any(fnmatch.fnmatch(name, pattern) for pattern in args.only):
            continue
        if not (path := folder / name).exists():
            start = time.perf_counter()
            write(path)
            minutes = (time.perf_counter() - start) / 60
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
            print(f"{name} took {minutes:.1f} min. The peak so far is {peak:.1f} GB.", flush=True)
        if not (saved := Path(f"{path}.json")).exists():
            measure = subject.gguf_quality if path.suffix == ".gguf" else subject.tflite_quality
            saved.write_text(json.dumps(measure(path)))
        qualities[path] = json.loads(saved.read_text())
    rows = []
    for path, rates in zip(qualities, speeds(list(qualities), subject.tested[0]), strict=True):
        (divergence, perplexity), megabytes = qualities[path], path.stat().st_size / 1e6
        figures = f"{megabytes:.1f} {divergence:.4f} {perplexity:.2f} {rates[0]:.0f} {rates[1]:.0f}"
        rows.append([path.name, *figures.split()])
    print(table([args.name, "MB", "KL", "Perplexity", "Tokens/s", "In a prompt"], rows))
    print(f"The float model's perplexity is {subject.float_perplexity():.2f}.")


if __name__ == "__main__":
    main()
