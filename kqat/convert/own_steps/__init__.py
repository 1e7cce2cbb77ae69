"""Keeping a model's own `train_step`, `compute_loss` and the like after quantization.

A quantized model is a new functional model, so it would lose the methods of the user's class. This
package makes it an instance of that class again, and gives it the attributes that those methods
use. It does nothing for a model that overrides none of Keras's steps.

The hard case is a step that calls an inner layer directly, such as `self.encoder(x)`. Where it can,
kqat quantizes such a layer apart, as a model of its own, and the attribute then holds that model.

    overrides.py     Finds the steps that a model overrides. It runs before the conversion.
    dry_run.py     Traces those steps on a copy of the model, to see which layers they call.
    attributes.py  Finds the quantized model's counterpart of each layer and attribute.
    model.py       Gives the quantized model the user's class. It runs after the conversion.
    saving.py      Writes the attributes into a saved model's config, and reads them back.
"""
