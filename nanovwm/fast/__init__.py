"""Faster inference. Nothing here changes what a model computes, but for rounding, so a first reading can skip it all.

`accelerate` is the door: it takes the reference networks of models/, and builds faster ones that are called alike.

    world.py         chooses among the rest for a world model, and precision.py among the number formats
    tokenizer.py     folded upsampling and packed convolutions
    block.py         the one inference block of a LLaMA, given its kind of linear layer, and a transformer of them
    layers.py        those kinds: plain, packed, float16 and bfloat16. int8.py has one more
    sampler.py       a frame in a few passes by Jacobi decoding, or for many rows with many_rows.py's attention
    cuda_graphs.py   on a GPU, the reference transformer replayed from graphs
    language.py      the same for a text model, in place
    watch.py         notices changed weights, and the hooks and edits that only the reference would show
"""

from .language import accelerate_in_place, original_weights
from .precision import Precision, check_can_save, check_quantize, usable_precision
from .watch import Watch
from .world import accelerate

__all__ = [
    "Precision",
    "Watch",
    "accelerate",
    "accelerate_in_place",
    "check_can_save",
    "check_quantize",
    "original_weights",
    "usable_precision",
]
