"""From a float Keras model to a quantized one that computes the same function.

conversion.py: Runs the stages in order. Start reading here.
original.py: The float model, and the check of the result against it.
tasks.py: The preprocessors of keras-hub's tasks.
splitting.py: The advice for a model that works on strings or hashes.
capture/: Traces the model into one flat graph.
passes/: Rewrite that graph into integer operators, and place the grids.
build/: Makes Keras layers from the graph.
own_steps/: Gives the result the model's own `train_step` and the like.
"""
