"""Cleans up after a recording that was stopped inside `torch.utils.checkpoint`."""

from types import GeneratorType


def close_checkpoints(error: BaseException) -> None:
    """End each checkpoint that `error` has left, the innermost first.

    A checkpoint's hooks are installed by a generator. Older releases of torch leave that suspended
    if the function raises, so the hooks would catch the tensors of later steps.
    """
    suspended, link = [], error.__traceback__
    while link is not None:
        if link.tb_frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            suspended += [x for x in link.tb_frame.f_locals.values() if type(x) is GeneratorType]
        link = link.tb_next
    for generator in reversed(suspended):
        generator.close()
