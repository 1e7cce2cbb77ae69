"""The linear maps that have a kernel: one description for convolutions, Dense and scaling.

Conversion reduces each such Keras layer to a `Linear`. Rounding then treats every kernel alike, as
a matrix with one column for each output channel.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import tensorflow as tf
from numpy.lib.stride_tricks import sliding_window_view

from kqat.core.numerics.volumes import Window, as_volumes, plane_kernel, sizes_of, stacked_planes

Kind = Literal["conv", "depthwise", "transposed", "dense", "scale"]


@dataclass(frozen=True)
class Linear:
    """A linear map on channels-last data, without its kernel.

    Kernels are laid out as in Keras. That of the kind "scale" is a vector with a factor for each
    channel.

    Attributes:
        kind: Which map it is. A grouped convolution is a "conv" whose kernel reads fewer channels
            than the input has.
        strides: A convolution's stride along each of its 1 to 3 spatial dimensions.
        dilations: The spacing of its taps along each of them.
        padding: "SAME" or "VALID".
        overhang: For a transposed convolution, its output size less its input size times its
            stride, along each of them.
    """

    kind: Kind
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    padding: str = "VALID"
    overhang: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for name in ("strides", "dilations", "overhang"):
            object.__setattr__(self, name, tuple(map(int, getattr(self, name))))

    def as_matrix(self, kernel: tf.Tensor) -> tf.Tensor:
        """Reshape a kernel to a matrix with one column for each output channel."""
        if self.kind == "transposed":
            kernel = tf.linalg.matrix_transpose(kernel)
        channel_axes = 2 if self.kind == "depthwise" else 1
        return tf.reshape(kernel, [-1, kernel.shape[-channel_axes:].num_elements()])

    def as_kernel(self, matrix: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
        """Turn the result of `as_matrix` back into a kernel of this shape."""
        if self.kind == "transposed":
            swapped = tf.reshape(matrix, [*shape[:-2], shape[-1], shape[-2]])
            return tf.linalg.matrix_transpose(swapped)
        return tf.reshape(matrix, shape)

    def by_input_channel(self, values: np.ndarray, shape: tf.TensorShape) -> np.ndarray:
        """Give each entry of the kernel's matrix the value of the input channel that it reads.

        Args:
            values: One for each input channel.
            shape: The kernel's shape.

        Returns:
            An array that broadcasts against the matrix. It has a single column if all are the same.
        """
        if self.kind == "scale":
            return values[None]
        area = shape[:-2].num_elements()
        if self.kind == "depthwise":
            return np.tile(np.repeat(values, shape[-1]), (area, 1))
        by_group = values.reshape(-1, shape[-1 if self.kind == "transposed" else -2]).T
        groups = by_group.shape[1]
        return np.tile(np.repeat(by_group, 1 if groups == 1 else shape[-1] // groups, 1), (area, 1))

    def in_two_dimensions(self) -> "Linear":
        """Describe a 1-D convolution as a 2-D one over a single row."""
        # TensorFlow's depthwise kernel wants equal strides; on one row the first has no effect.
        row_stride = self.strides[0] if self.kind == "depthwise" else 1
        strides, dilations = (row_stride, *self.strides), (1, *self.dilations)
        return Linear(self.kind, strides, dilations, self.padding, (0, *self.overhang))

    def over_planes(self) -> "Linear":
        """Describe the 2-D convolution that follows `stacked_planes`, in place of a 3-D one."""
        return Linear(self.kind, self.strides[1:], self.dilations[1:], self.padding)

    def __call__(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        """Apply the map with TensorFlow's stock operators. `x` has its channels last."""
        if self.kind == "scale":
            return x * kernel
        if self.kind == "dense":
            return tf.matmul(x, kernel) if x.shape.rank == 2 else tf.tensordot(x, kernel, 1)
        if len(self.strides) == 3:
            planes = stacked_planes(x, self.depth_window(kernel.shape[0]), kernel.shape[-2])
            return as_volumes(self.over_planes()(planes, plane_kernel(kernel)), x)
        if len(self.strides) == 1:
            rows = self.in_two_dimensions()(tf.expand_dims(x, 1), tf.expand_dims(kernel, 0))
            return tf.squeeze(rows, 1)
        if self.kind == "depthwise":
            strides = (1, *self.strides, 1)
            return tf.nn.depthwise_conv2d(x, kernel, strides, self.padding, None, self.dilations)
        if self.kind == "transposed":
            return self._transposed(x, kernel)
        groups = x.shape[-1] // kernel.shape[-2]
        if groups == 1:
            return self._convolve(x, kernel)
        # TensorFlow has no CPU gradient for a grouped convolution.
        pairs = zip(tf.split(x, groups, -1), tf.split(kernel, groups, -1), strict=True)
        return tf.concat([self._convolve(*pair) for pair in pairs], -1)

    def patches(self, x: np.ndarray, shape: tf.TensorShape) -> np.ndarray:
        """Gather the input values that each output position reads, as im2col does.

        It serves Dense and ordinary, grouped or depthwise convolutions.

        Args:
            x: A batch of inputs, with the channels last.
            shape: The kernel's shape.

        Returns:
            An array [groups, positions of all the examples, rows of the kernel's matrix].
        """
        if self.kind == "dense":
            return x.reshape(1, -1, shape[0])
        windows, rank = self.windows(shape), len(self.strides)
        padding = [w.padding(size) for w, size in zip(windows, x.shape[1:-1], strict=True)]
        x = np.pad(x, [(0, 0), *padding, (0, 0)]) if np.any(padding) else x
        depth = 1 if self.kind == "depthwise" else shape[-2]
        grouped = np.moveaxis(x.reshape(*x.shape[:-1], -1, depth), -2, 0)
        spans = [window.span for window in windows]
        found = sliding_window_view(grouped, spans, tuple(range(2, 2 + rank)))
        steps = (slice(None, None, step) for step in (1, 1, *self.strides, 1, *self.dilations))
        by_tap = np.moveaxis(found[tuple(steps)], 2 + rank, -1)
        return by_tap.reshape(len(grouped), -1, shape[:-2].num_elements() * depth)

    def windows(self, shape: tf.TensorShape) -> list[Window]:
        """Describe a convolution's kernel of this shape along each spatial dimension."""
        fields = zip(shape[:-2], self.strides, self.dilations, strict=True)
        return [Window(*each, self.padding == "SAME") for each in fields]

    def output_sizes(self, sizes: Sequence[int], shape: tf.TensorShape) -> list[int]:
        """Compute the spatial sizes of a convolution's result from its input's and its kernel's."""
        pairs = zip(self.windows(shape), sizes, strict=True)
        return [(size + sum(w.padding(size)) - w.span) // w.stride + 1 for w, size in pairs]

    def depth_window(self, taps: int) -> Window:
        """Describe a 3-D convolution's kernel along the depth, where it has so many taps."""
        return Window(taps, self.strides[0], self.dilations[0], self.padding == "SAME")

    def _convolve(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return tf.nn.convolution(x, kernel, self.strides, self.padding, dilations=self.dilations)

    def _transposed(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        sizes = sizes_of(x)
        spatial = [sizes[1 + i] * self.strides[i] + self.overhang[i] for i in range(2)]
        shape = tf.stack([sizes[0], *spatial, kernel.shape[-2]])
        return tf.nn.conv2d_transpose(x, kernel, shape, self.strides, self.padding)
