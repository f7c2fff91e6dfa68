"""The front end for PyTorch: a model or a loss becomes a trace, which the compiler builds from."""

from lfc import InputError


class UnsupportedError(InputError):
    """Something that a trace cannot say. Whoever knows its place puts that before it."""


class MixingError(UnsupportedError):
    def __init__(self) -> None:
        super().__init__(
            "this mixes different tokens, or depends on the number of them, which only attention, "
            "a convolution or a scan may; call attention through transformers' AttentionInterface, "
            "or scaled_dot_product_attention with is_causal=True"
        )
