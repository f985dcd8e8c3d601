"""Check the batch indices, noise and weights that a caller gives in place of the agent's own."""

from __future__ import annotations

from collections.abc import Mapping

from hotloop._arrays import Array, as_array, as_floats, as_ids, require_finite
from hotloop._backend import Stored
from hotloop._errors import InputError, InputTypeError
from hotloop._sac.layout import LOG_ALPHA
from hotloop._sac.options import Options


def as_indices(indices: object, steps: int, options: Options, stored: int) -> Array:
    array, shape = as_array("indices", indices), (steps, options.batch_size)
    if array.shape != shape:
        raise InputError(
            f"indices has shape {array.shape}, but it must be [steps, batch_size]: {shape}."
        )
    return as_ids("indices", array, stored, "the replay buffer")


def as_noise(noise: object, leading: tuple[int, ...], axes: str, options: Options) -> Array:
    """Check noise of shape `[*leading, action_dim]`. `axes` names the leading axes in an error."""
    array = as_floats("noise", noise, options.dtype)
    if array.shape != (shape := (*leading, options.action_dim)):
        raise InputError(
            f"noise has shape {array.shape}, but it must be [{axes}, action_dim]: {shape}."
        )
    require_finite("noise", array)
    return array


def as_weights(state: object, params: Mapping[str, Stored]) -> dict[str, Array]:
    """Check that `state` has a finite array for each of `params`. Only log α may be missing."""
    if not isinstance(state, Mapping):
        raise InputTypeError(f"state is a {type(state).__name__}, but it must be a mapping.")
    missing = [key for key in params if key not in state and key != LOG_ALPHA]
    unknown = [key for key in state if key not in params]
    if missing or unknown:
        raise InputError(
            f"state lacks the keys {missing} and has the unknown keys {unknown}. It must come "
            "from an agent with the same depths, n_critics and layer_norm."
        )
    arrays = {key: as_floats(key, value, params[key].dtype) for key, value in state.items()}
    for key, array in arrays.items():
        if array.shape != params[key].shape:
            raise InputError(
                f"{key} has shape {array.shape}, but this agent's is {params[key].shape}."
            )
        require_finite(key, array)
    return arrays
