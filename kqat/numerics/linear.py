"""The linear maps that carry a kernel: one description for convolutions, Dense and scaling."""

from dataclasses import dataclass
from typing import Literal

import tensorflow as tf

Kind = Literal["conv", "depthwise", "transposed", "dense", "scale"]


@dataclass(frozen=True)
class Linear:
    """A map on channels-last data. Convolutions have one stride for each of 1 or 2 dimensions.

    Kernels are laid out as in Keras. That of "scale" is a vector with a factor a channel.
    """

    kind: Kind
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    padding: str = "VALID"
    overhang: tuple[int, ...] = ()  # a transposed convolution's output size, less size x stride

    def __post_init__(self) -> None:
        for name in ("strides", "dilations", "overhang"):
            object.__setattr__(self, name, tuple(map(int, getattr(self, name))))

    def as_matrix(self, kernel: tf.Tensor) -> tf.Tensor:
        """The kernel with one column for each output channel."""
        if self.kind == "transposed":
            kernel = tf.linalg.matrix_transpose(kernel)
        channel_axes = 2 if self.kind == "depthwise" else 1
        return tf.reshape(kernel, [-1, kernel.shape[-channel_axes:].num_elements()])

    def as_kernel(self, matrix: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
        if self.kind == "transposed":
            swapped = tf.reshape(matrix, [*shape[:-2], shape[-1], shape[-2]])
            return tf.linalg.matrix_transpose(swapped)
        return tf.reshape(matrix, shape)

    def in_two_dimensions(self) -> "Linear":
        """A 1-D convolution as a 2-D one over a single row."""
        # TensorFlow's depthwise kernel wants equal strides; on one row the first has no effect.
        row_stride = self.strides[0] if self.kind == "depthwise" else 1
        strides, dilations = (row_stride, *self.strides), (1, *self.dilations)
        return Linear(self.kind, strides, dilations, self.padding, (0, *self.overhang))

    def __call__(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        if self.kind == "scale":
            return x * kernel
        if self.kind == "dense":
            return tf.matmul(x, kernel) if x.shape.rank == 2 else tf.tensordot(x, kernel, 1)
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

    def _convolve(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return tf.nn.convolution(x, kernel, self.strides, self.padding, dilations=self.dilations)

    def _transposed(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        sizes = [tf.shape(x)[i] if size is None else size for i, size in enumerate(x.shape)]
        spatial = [sizes[1 + i] * self.strides[i] + self.overhang[i] for i in range(2)]
        shape = tf.stack([sizes[0], *spatial, kernel.shape[-2]])
        return tf.nn.conv2d_transpose(x, kernel, shape, self.strides, self.padding)
