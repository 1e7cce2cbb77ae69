"""What the layers of a quantized model have in common.

Each activation travels together with its grid, since the next layer needs the scale to round its
bias. A layer therefore takes a flat list `[values, grid, values, grid, ...]`, and returns one.

Keras enters a layer through `call`, in training or in inference. `replay.Replay` enters it through
`forward_all`, in any `Mode`.
"""

import warnings
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import tensorflow as tf

from kqat.core import KqatError, compat
from kqat.core.numerics.grid import Grid, no_grid
from kqat.layers.resetting import ResetsStates
from kqat.layers.site import Site
from kqat.layers.versioned import Untracked, VersionedLayer


class Mode(Enum):
    """How much of the rounding a layer applies."""

    TRAINING = auto()  # the fused training arithmetic; ranges and BN statistics move
    TUNING = auto()  # the fused arithmetic on the deployed model: no dropout, and nothing moves
    DEPLOYED = auto()  # what the exported file computes, in standard FakeQuant operators
    CALIBRATING = auto()  # as deployed, but activations are not rounded
    FLOAT = auto()  # nothing is rounded

    @property
    def learns(self) -> bool:
        """Whether a backward pass follows."""
        return self in (Mode.TRAINING, Mode.TUNING)


class Signal(NamedTuple):
    """What passes between two layers: real values, and the grid that they lie on."""

    values: tf.Tensor
    grid: tf.Tensor  # a packed Grid


class QuantizedLayer(VersionedLayer, ResetsStates):
    """The base class of a layer that stands for one operator of the deployed model.

    Args:
        sites: A `Site`, or its configuration, for each call of the layer.
        grids: For each site, the `ActivationGrid` that the layer applies itself, or None.
        own: The layer's `Weights`, or None if its programs read no variable.
        counts_steps: Whether something switches at a given training step. The variable `calls` then
            counts the layer's calls in training.
        metrics: The Keras metrics that it updates.
    """

    _has_warned = False

    def __init__(
        self,
        sites: Sequence[Any],
        grids: Sequence[Any] = (),
        own: Any = None,
        counts_steps: bool = False,
        metrics: Sequence[Any] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._sites = Untracked([Site.from_config(s) if isinstance(s, dict) else s for s in sites])
        self.own = self.deserialize(own)
        for index, grid in enumerate(grids):
            setattr(self, f"grid_{index}", self.deserialize(grid))
        self.calls = compat.add_variable(self, "calls", 0.0, False) if counts_steps else None
        compat.held_metrics(self).extend(map(self.deserialize, metrics))

    @property
    def sites(self) -> list[Site]:
        """The description of each place where the model calls this layer."""
        return self._sites.value

    def grid_at(self, site: int) -> Any:
        """Get the `ActivationGrid` that the layer itself applies at this site.

        It is None where the result's grid is shared, derived from an input's, or absent.
        """
        return getattr(self, f"grid_{site}", None)

    def arguments(self) -> dict[str, Any]:
        return {
            "sites": [site.get_config() for site in self.sites],
            "grids": [self.serialize(self.grid_at(site)) for site in range(len(self.sites))],
            "own": self.serialize(self.own),
            "counts_steps": self.calls is not None,
            "metrics": list(map(self.serialize, compat.held_metrics(self))),
        }

    def output_specs(self, inputs: list[Any], site: int) -> list[tf.TensorSpec]:
        """Describe the flat outputs of `call`: each result, followed by its packed grid."""
        grid = tf.TensorSpec([len(Grid._fields)])
        return [spec for result in self.result_specs(site) for spec in (result, grid)]

    def result_specs(self, site: int) -> list[tf.TensorSpec]:
        """Describe the results at this site, without their grids."""
        return [tf.TensorSpec(self.sites[site].shape, self.sites[site].dtype)]

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: list[tf.Tensor], training: Any = None, site: int = 0) -> list[tf.Tensor]:
        """Run the layer for Keras, on a flat list of values and grids."""
        specs = self.output_specs(inputs, site)
        if compat.wants_only_shapes() and all(spec.shape[1:].is_fully_defined() for spec in specs):
            return [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in specs]
        signals = paired(tf.nest.flatten(inputs))  # tf_keras unwraps a list of one on loading
        if training is None and compat.is_taping() and not compat.is_in_quantized_model():
            self._warn_of_missing_flag()
        results = self.forward_all(signals, site, mode_of(training))
        for result, spec in zip(results, values_of(specs), strict=True):
            result.values.set_shape(spec.shape)
        if self.sites[site].unrounded:
            results = [self._as_head(results[0], signals, site, training)]
        self.report(results[0].values, signals, site, mode_of(training))
        return [tensor for result in results for tensor in result]

    def _warn_of_missing_flag(self) -> None:
        if self.trainable_weights and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "Quantized layers run under a GradientTape without training=True, in a model that "
                "was cut from a quantized one, or opened from an older or an .h5 file. Their "
                "ranges stand still there. Pass training=True to train them, or else False.",
                stacklevel=1,
            )

    def _as_head(
        self, result: Signal, signals: Sequence[Signal], site: int, training: Any
    ) -> Signal:
        """Choose between a final softmax's or sigmoid's rounded and exact probabilities.

        Predictions get the values on the file's grid. A loss gets exact ones, since small
        probabilities round to zero.
        """
        is_for_loss = training or compat.is_taping() or compat.is_evaluating()
        if not is_for_loss and tf.executing_eagerly():
            return result
        program = self.sites[site].unrounded
        assert program is not None
        (exact,) = program([signal.values for signal in signals], [])
        # Without the second term, a learned range in the head would have no gradient at all.
        # The sum is in float32, as half precision flushes small probabilities to zero.
        values = tf.cast(exact, tf.float32) + 0 * tf.cast(result.values, tf.float32)
        logits = compat.logits_of(result.values)
        logits = compat.logits_of(exact) if logits is None else logits
        values = compat.with_logits(tf.ensure_shape(values, result.values.shape), logits)
        if not is_for_loss:
            values = compat.swap_if_loss_follows(tf.cast(result.values, tf.float32), values)
        return result._replace(values=values)

    def forward(self, signals: Sequence[Signal], site: int, mode: Mode) -> Signal:
        """Compute the result of one call. Each kind of layer defines this, or else `forward_all`.

        Args:
            signals: The call's inputs, each with its grid.
            site: The index of the call among `sites`.
            mode: What is rounded, and whether ranges and statistics move.

        Returns:
            The result with its grid. If a shared grid follows the layer, the result is not rounded
            yet. Its grid is then inactive, and holds the least scale that the shared grid may have.
        """
        raise NotImplementedError

    def forward_all(self, signals: Sequence[Signal], site: int, mode: Mode) -> list[Signal]:
        """Compute all the results of one call. Only kept layers and loops may have several."""
        return [self.forward(signals, site, mode)]

    def report(self, result: tf.Tensor, signals: Sequence[Signal], site: int, mode: Mode) -> None:
        """Give Keras the losses, the metrics and the mask of one call. A replay leaves this out."""

    def operands(self, signals: Sequence[Signal], site: int) -> list[tf.Tensor]:
        """Compute the operator's operands from the call's inputs and the layer's float weights."""
        return self.run_program([signal.values for signal in signals], site)

    def run_program(self, inputs: Sequence[tf.Tensor], site: int) -> list[tf.Tensor]:
        """Compute the operands as `operands` does, from inputs that have no grids."""
        return self.sites[site].program(inputs, self.own.tensors() if self.own else [])

    def count_step(self) -> tf.Tensor | None:
        """Count a call in training, and return the number of training steps before this one.

        Returns None if the layer has nothing that switches at a given step.
        """
        if self.calls is None:
            return None
        calls = tf.convert_to_tensor(self.calls)
        self.calls.assign(calls + 1)
        return tf.floor((calls + 0.5) / len(self.sites))  # the half guards against round-off

    def working_dtype(self, mode: Mode) -> str:
        """The type to compute in. Keras's mixed precision applies in training only."""
        return self.compute_dtype if mode is Mode.TRAINING else "float32"


def values_of(flat: Sequence[Any]) -> Sequence[Any]:
    """Drop the grids from a layer's flat inputs or outputs."""
    return flat[::2]


def paired(tensors: Sequence[tf.Tensor]) -> list[Signal]:
    """Group a layer's flat inputs into signals. An input of the model comes without a grid."""
    if len(tensors) == 1:
        return [Signal(tensors[0], no_grid())]
    return [Signal(*pair) for pair in zip(tensors[::2], tensors[1::2], strict=True)]


def mode_of(training: Any) -> Mode:
    """Translate Keras's `training` flag into a mode.

    Raises:
        KqatError: The flag is a tensor whose value is unknown while tracing.
    """
    if tf.is_tensor(training):
        training = tf.get_static_value(training)
        if training is None:
            raise KqatError("A quantized model needs `training` as True or False, not a tensor.")
    return Mode.TRAINING if training else Mode.DEPLOYED
