"""The one package that imports Keras or tfmot, or uses a private name of theirs or TensorFlow's.

kqat works with both Keras 3 and `tf_keras` (Keras 2), and accepts the annotations of the TensorFlow
Model Optimization Toolkit (tfmot). Other packages write `compat.name(...)`, and so work with either
Keras. A few helpers with one user, such as those of `subclassing.py` and `training.py`, are
imported from their modules.

    kerases.py        Imports the two Keras and tfmot, and tells which an object belongs to.
    reading.py        Reads a model: its layers, weights, inputs, outputs and calls.
    building.py       Makes models and layers like the user's.
    copying.py        Deep-copies layers by their attributes.
    variables.py      Makes, copies and renames variables.
    portable.py       Base classes for a layer that is written once for both Keras.
    serialization.py  Registers, serializes and rebuilds objects in either Keras.
    loading.py        Opens `.keras` files, `.h5` files and SavedModels.
    calling.py        What a layer can learn about the call that it is in.
    states.py         The states of stateful recurrent layers.
    subclassing.py    Gives a functional model the user's model class.
    tracing.py        Traces, reads and freezes TensorFlow graphs.
    training.py       Optimizers, metrics and batch normalization during training.
    wrappers.py       Temporarily replaces a layer's methods, and bypasses tfmot's wrappers.

A private name that must exist is read without a default, so that a release which moves it raises an
error. `tests/core/compat/test_private_names.py` checks each against the installed libraries.
"""

# Each import here is a re-export.
# ruff: noqa: F401
from kqat.core.compat.building import (
    copy_state,
    fresh_inputs,
    functional_like,
    in_float32,
    last_axis_copy,
    set_dtype_policy,
    unbuilt_copy,
    uncopyable,
)
from kqat.core.compat.calling import (
    evaluating,
    holding,
    in_quantized_model,
    is_evaluating,
    is_exporting,
    is_in_quantized_model,
    is_metric_result,
    is_taping,
    logits_of,
    mask_of,
    set_mask,
    swap_if_loss_follows,
    wants_only_shapes,
    with_logits,
    without_autograph,
    without_tape,
)
from kqat.core.compat.copying import Copier
from kqat.core.compat.kerases import (
    KERASES,
    Callback,
    Keras,
    Layer,
    Model,
    Shape,
    TfmotAnnotation,
    TfmotQuantizeConfig,
    TfmotQuantizer,
    Variable,
    check_backend,
    functional_class,
    is_keras3,
    is_layer,
    is_model,
    is_stock,
    is_variable,
    keras_of,
    reason_of,
    tfmot,
)
from kqat.core.compat.loading import load_h5, load_model, load_saved_model, saved_model_config
from kqat.core.compat.portable import DeclaredLayer, PortableLayer, TfmotView
from kqat.core.compat.reading import (
    added_losses,
    children,
    deferred_losses,
    depthwise_kernel,
    describe_weights,
    graph_io,
    handles,
    held_metrics,
    layer_calls,
    layer_tree,
    layers_in,
    objectives,
    output_names,
    path_of,
    producer,
    untracked,
)
from kqat.core.compat.serialization import deserialize, register, serialize
from kqat.core.compat.states import first_states, from_zero_states, kept_states, run_for_inference
from kqat.core.compat.tracing import (
    PROCESS_LOCK,
    ScratchGraph,
    frozen_function,
    functions_inlined,
    in_full_precision,
    with_autograph,
)
from kqat.core.compat.variables import (
    add_constraint,
    add_variable,
    as_tf_variable,
    keep_weights,
    new_variable,
    set_path,
    snapshot,
)
from kqat.core.compat.wrappers import patch_attributes, tfmot_wrappers_bypassed
