"""The first stage of a conversion: tracing a Keras model into one flat graph of `ir.Node`s.

**What is traced.** kqat calls the model on placeholders, inside a TensorFlow graph that never runs.
The model's Python code executes once, as under `tf.function`, and leaves its operators in that
graph. So functional, nested and subclassed models of either Keras all look alike afterwards. The
model is traced twice, with `training` False and True, and the two traces must agree.

**How operators are attributed to layers.** During the trace, each layer's `call` is replaced by a
hook that notes how many operators the graph has on entry and on exit. An operator's position in the
graph then gives its *scope*: the layer calls that were under way, outermost first. Rules, layer
names and error messages all go by scopes.

**Recorders and leaves.** Some layers are better not traced, such as an LSTM, whose `call` makes a
while loop. For these the hook runs a *recorder* in place of `call`: a function that states the
layer's computation in the form that kqat wants. A recorder may use ordinary TensorFlow operators.
For one of kqat's own, such as "Linear", it records a *leaf*: a placeholder in the graph, with a
note of the operator and the operands that it stands for.

**From the trace to nodes.** The reader walks back from the outputs, and makes a node of each
operator and each leaf. It folds constants on the way, and lowers some operators to more basic ones.

    flatten.py           The entry point: traces twice, and merges the two graphs.
    trace.py             Runs the model with hooks on its layers.
    recording.py         The graph and its leaves, which recorders and expansions add to.
    stock_layers.py      Which of Keras's layers have recorders, and the simple recorders.
    recurrent_layers.py  The recorders for recurrent layers.
    lookups.py           The recorders for `IntegerLookup` and `CategoryEncoding`.
    reader.py            Turns a trace's operators into nodes.
    expansions.py        Lowers TensorFlow operators to more basic ones, for the reader.
    custom_gradients.py  Keeps the backward pass of a `tf.custom_gradient` function.
"""
