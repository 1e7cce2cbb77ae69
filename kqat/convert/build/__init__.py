"""Building a Keras model of quantized layers from a graph whose grids are placed.

rebuild.py: Walks the graph, and connects the layers. Start reading here.
layer_plan.py: Decides which nodes become calls of which layer, their order, and their names.
layer_factory.py: Makes the layer for each group of nodes.
weight_copies.py: Copies the float model's variables and metrics.
loop_layers.py: Gathers the layers of a recurrent cell into one layer.
kept_structures.py: Finds the pruned and the clustered kernels, whose pattern training keeps.
"""
