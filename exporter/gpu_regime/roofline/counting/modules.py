"""Which parts of a model a checkpoint means by a module's name, glob or regular expression.

The text is only searched for known words. It is never run as a pattern, which could take for ever.
"""

import re
from typing import TypeAlias

from gpu_regime.roofline.counting.blocks import ModelPart

# A part in one layer, or in every layer where the number is None.
Place: TypeAlias = tuple[ModelPart, int | None]

_LONGEST_NAME = 200
_NOT_THE_DECODER = re.compile(r"vision|visual|audio|mtp")
_LAYER = re.compile(r"layers\.(\d{1,4})(?!\d)(.*)", re.ASCII)
# The end of a name that covers a part's matrices, and not only its norms or its router.
_WHOLE = (
    r"(?:\.\(?(?:[qo]_proj|qkv_proj|out_proj|up_proj|gate_up_proj|down_proj|q\||gate\|up).*"
    r"|[.*$]*)$"
)
_PARTS = {
    ModelPart.SHARED_EXPERTS: re.compile(f"shared_(?:experts?|mlp){_WHOLE}"),
    ModelPart.EXPERTS: re.compile(r"(?<!shared_)experts"),
    ModelPart.RECURRENT: re.compile(rf"(?:linear_attn|mamba){_WHOLE}|mixer\.out_proj"),
    ModelPart.ATTENTION: re.compile(rf"(?:self_attn|\battn){_WHOLE}|mixer\.o_proj"),
    ModelPart.MLP: re.compile(rf"(?:mlp|feed_forward){_WHOLE}|mixer\.down_proj"),
    ModelPart.HEAD: re.compile(r"lm_head[.*$]*$"),
}


def places(module: str) -> list[Place]:
    if len(module) > _LONGEST_NAME or _NOT_THE_DECODER.search(module):
        return []
    name = module.replace("\\", "")
    layer = _LAYER.search(name)
    number = int(layer[1]) if layer else None
    if layer and not layer[2].strip(".*$"):
        return [(part, number) for part in ModelPart]
    return [(part, number) for part, words in _PARTS.items() if words.search(name)][:1]
