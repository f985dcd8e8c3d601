"""What to write in place of an operation that can't be compiled."""

_MASK = "Keep the shape and use the mask as a weight, as in (x * mask).sum() / mask.sum()."
_SHAPE = "gives a shape that depends on the data."

_ADVICE = {
    "nonzero": f"{_SHAPE} {_MASK}",
    "masked_select": f"{_SHAPE} {_MASK}",
    "Indexing with a mask": f"{_SHAPE} {_MASK} To assign, use torch.where(mask, new, x). "
    "For a mask that never changes, index with a mask.nonzero(as_tuple=True) made outside.",
    "repeat_interleave": f"with a tensor of counts {_SHAPE} Pass output_size.",
    "bincount": f"{_SHAPE} Pass a minlength that is greater than every id.",
    **dict.fromkeys(
        ("_unique", "_unique2", "unique_dim", "unique_consecutive"),
        f"{_SHAPE} Count with torch.bincount(ids, minlength=n), or do it outside the step.",
    ),
    **dict.fromkeys(
        ("_dirichlet_grad", "_standard_gamma_grad"),
        "(the gradient of rsample) can't be compiled. Use sample() with log_prob().",
    ),
    "linalg_lu_solve": (
        "(the gradient of solve or logdet) can't be compiled. Use torch.linalg.inv(A) @ b, or "
        "2 * torch.linalg.cholesky(A).diagonal().log().sum()."
    ),
    "_nested_tensor_from_mask_left_aligned": (
        "makes nested tensors, whose shapes depend on the data. Build the TransformerEncoder with "
        "enable_nested_tensor=False, which changes only its results at padded positions."
    ),
    "_local_scalar_dense": "reads a tensor into Python. Keep the value as a tensor.",
}

REFUSED = frozenset(_ADVICE)


def refusal(name: str) -> str:
    default = (
        "can't be compiled. Write it with simpler operations, or compute it outside the fused "
        "function and pass in the result."
    )
    return f"{name} {_ADVICE.get(name, default)}"
