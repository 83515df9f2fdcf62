"""The public passes that run on their own, on a GraphModule or in an ExecuTorch pass manager."""

from lowerkit.common.rewrite import Context, GraphModulePass, Precision
from lowerkit.common.rules.contractions import EINSUM_RULES
from lowerkit.common.rules.distances import CDIST_RULES
from lowerkit.common.rules.triangular import convert_triu_to_mask

from .targets import Htp


class DecomposeEinsum(GraphModulePass):
    """Replaces `einsum` with `permute`, `reshape`, and `matmul` or `linear`, which the quantizer annotates."""

    rules = EINSUM_RULES
    context = Context(Htp())


class DecomposeTriu(GraphModulePass):
    """Replaces `triu` with `where` and a constant mask, without any scalar comparison."""

    rules = (convert_triu_to_mask,)
    context = Context(Htp())


class DecomposeCDist(GraphModulePass):
    """Decomposes `cdist` and `_cdist_forward` for any `p`, including batched and broadcast inputs."""

    rules = CDIST_RULES
    context = Context(Htp(), Precision("fp16"))
