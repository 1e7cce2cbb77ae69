"""A language model's file, fed as an app feeds it, gives what the model gives on the whole text."""

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from language_models import MODELS, NAMES, POSITIONS, WIDTH, WORDS, causal, decoder, texts
from support import accepts_loss, chain, classifier, decibels, forks_workers, read, refused

import kqat
from kqat.formats.litert import flatbuffer

pytestmark = forks_workers
L = keras.layers
CONTEXT = 80


def exported(model, path, context=CONTEXT, **scheme):
    q = kqat.quantize_model(model, target="cpu", **scheme)
    kqat.export(q, path, context=context)
    return q


def as_an_app(path, ids):
    """The logits of each token after the first 64, from the plain interpreter."""
    interpreter = Interpreter(str(path))
    prefill, decode = map(interpreter.get_signature_runner, ("prefill_64", "decode"))
    ports = decode.get_input_details().items()
    caches = {name: np.zeros(x["shape"], x["dtype"]) for name, x in ports if "kv_cache" in name}
    caches = prefill(tokens=ids[None, :64], input_pos=np.arange(64, dtype="int32"), **caches)
    for position in range(64, len(ids)):
        caches = decode(tokens=ids[None, [position]], input_pos=np.int32([position]), **caches)
        logits = caches.pop("logits")
        assert logits.shape == (1, 1, WORDS)
        yield logits.ravel()


@pytest.mark.parametrize("name", NAMES)
def test_each_decoded_token_has_the_logits_of_the_whole_text(name, path):
    model = MODELS[name]()
    q, x = exported(model, path), texts(model, 1, CONTEXT)
    ids = x["token_ids"][0] if isinstance(x, dict) else x[0]
    expected = np.log(q(x)[0, 64:]) if "normalized" in name else np.array(q(x)[0, 64:])
    for found, wanted in zip(as_an_app(path, ids), expected, strict=True):
        # Round-off may tip an input to the next code, and later layers then round otherwise.
        assert decibels(wanted - wanted.mean(), found - found.mean()) > 33
    assert {cache.shape[-2] for cache in read(path).main.inputs[2:]} == {CONTEXT}
    report = kqat.verify(q, path, x, reference=model)
    assert report.ok, str(report)
    steps = [layer.steps for layer in report.layers if "FULLY_CONNECTED" in layer.operators]
    assert "xnnpack, decode" in steps[-1] and "xnnpack, prefill_64" in steps[0]


@pytest.mark.parametrize("name", [x for x in NAMES if x.values[0] in ("grouped", "llama")])
def test_a_cache_holds_each_group_s_keys_once_and_the_file_each_kernel_once(name, path):
    q = exported(MODELS[name](), path)
    file = read(path)
    assert file.input_names == [
        "tokens",
        "input_pos",
        *(f"kv_cache_{x}_{i}" for i in "01" for x in "kv"),
    ]
    assert {np.prod(x.shape) for x in file.main.inputs[2:]} == {CONTEXT * 2 * 8}
    kernels = [x.kernel for x in kqat.integer_weights(q).values() if x.kernel.ndim == 2]
    content = path.read_bytes()
    assert [content.count(x.tobytes()) + content.count(x.T.tobytes()) for x in kernels] == [
        1
    ] * len(kernels)


def test_a_mask_takes_bytes_by_the_context_and_not_by_its_square(path):
    sizes = []
    for context in (POSITIONS // 2, POSITIONS):
        exported(decoder(), path, context)
        sizes.append(path.stat().st_size)
    assert sizes[1] - sizes[0] < 1.1 * (POSITIONS // 2) * (WIDTH + 2) * 4  # the learned positions


def test_generate_takes_a_prompt_of_any_length_and_ends_cleanly(path):
    q, file = exported(decoder(), path), kqat.TFLiteModel(path)
    for length in (1, 5, 65, 66, 79):
        prompt = texts(q, 1, length)[0]
        ids = file.generate(prompt, length + 6)
        assert list(ids[:length]) == list(prompt) and len(ids) == min(length + 6, CONTEXT)
        scores = np.array(q(ids[None, :-1])[0, length - 1 :])
        chosen = np.take_along_axis(scores, ids[length:, None], 1)[:, 0]
        assert np.all(chosen > scores.max(1) - 0.02)  # the best, but for a near tie
    ids = file.generate([3, 4], 1000)
    assert len(ids) == CONTEXT and np.array_equal(file.generate(ids, 1000), ids)
    assert list(file.generate([3, 4], 1000, stop_token_ids=[ids[2]])) == list(ids[:3])
    for prompt, message in [
        ([], "one list of token ids"),
        ([[1, 2]], "one list of token ids"),
        ([WORDS], "outside the model's 0 to 95"),
        ([1] * (CONTEXT + 1), "context is 80"),
    ]:
        with refused(message):
            file.generate(prompt, 10)


def test_a_short_context_and_padding_at_the_end(path):
    model = MODELS["padded, fixed and normalized"]()
    q, file, x = exported(model, path, 10), kqat.TFLiteModel(path), texts(model, 2)
    assert len(file.generate([1], 50)) == 10
    x[0, 30:] = 0
    assert kqat.verify(q, path, x).ok and kqat.compare(model, path, x).kl_divergence < 1e-3
    with refused("padding before a token"):
        file.predict(x[:, ::-1])


@accepts_loss
def test_verify_finds_a_prefill_that_differs(path):
    q = exported(decoder(), path, bits=(4, 8), block_size=32)
    assert kqat.verify(q, path, texts(q, 1)).is_the_model
    file = read(path)
    mask = next(op for op in file.subgraphs[1].operators if op.outputs[0].shape == (1, 1, 64, 80))
    mask.inputs[0] = mask.inputs[0].with_values(np.roll(mask.inputs[0].array(), -1, -1))
    path.write_bytes(flatbuffer.encode(file))
    failed = kqat.verify(q, path, texts(q, 1)).failed
    assert failed[0].steps["xnnpack, prefill_64"] > 1 >= failed[0].steps["xnnpack, decode"]


def ahead():
    return lambda x: L.MultiHeadAttention(4, 8)(x, x)


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: decoder(ahead), {}, "'multi_head_attention.*looks at later tokens"),
        (lambda: decoder(lambda: L.Conv1D(WIDTH, 2, padding="causal")), {}, "'conv1d.*streaming"),
        (lambda: decoder(lambda: L.GRU(WIDTH, return_sequences=True)), {}, "'gru.*streaming"),
        (decoder, {"context": POSITIONS + 1}, "'embedded' does not run on 101 tokens"),
        (lambda: decoder(length=20), {}, "'ids' takes 20 tokens"),
        (lambda: classifier(keras), {}, "is no language model"),
        (decoder, {"context": 1.5}, "Give 2 or more tokens"),
        (decoder, {"batch_size": 2}, "leave out streaming, batch_size"),
    ],
)
def test_what_has_no_cache_is_refused(build, options, message, path):
    q = kqat.quantize_model(build(), dynamic=True)
    with refused(message):
        kqat.export(q, path, **{"context": CONTEXT, **options})
    assert not path.exists()


@pytest.mark.parametrize("name", ["embedded", "attention0"])
def test_a_skipped_embedding_or_attention_is_named(name, path):
    q = kqat.quantize_model(decoder(), target="cpu", rules=[kqat.Rule(name, skip=True)])
    with refused(f"a layer in float: {name}"):
        kqat.export(q, path, context=CONTEXT)


def test_a_static_model_and_a_file_without_a_cache_name_the_remedy(path):
    model = decoder(lambda: causal(L.MultiHeadAttention(1, 8)), 8)
    q = kqat.quantize_model(model, calibration_data=texts(model), bits=(8, 16))
    with refused("is static.*target='cpu'"):
        kqat.export(q, path, context=8)
    kqat.export(kqat.quantize_model(chain(keras, L.Dense(2), shape=(3,)), target="cpu"), path)
    with refused("context=N"):
        kqat.TFLiteModel(path).generate([1], 2)
