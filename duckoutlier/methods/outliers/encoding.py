"""The values that the numeric models see: digests of identifiers, and unwrapped times of day."""

import numpy as np

from duckoutlier.expressions.digests import digest_number
from duckoutlier.expressions.nodes import Expression, stack, where
from duckoutlier.methods.outliers.model import OutliersFit
from duckoutlier.methods.outliers.roles import Role


def encode_cells(fit: OutliersFit, x: Expression, not_null: Expression) -> Expression:
    """Return the row's numeric cells `x` as the models of `fit` see them."""
    if fit.clock_model:
        x = fit.clock_model.unwrap(x, not_null)
    if not fit.identifier_indices:
        return x
    # Digests still distinguish the rows, and no parameter that is fitted on them reveals one.
    digested = stack(
        *(
            digest_number(x[index]) if index in fit.identifier_indices else x[index]
            for index in range(x.width or 0)
        )
    )
    if fit.roles is None:
        return digested
    # A column may be an identifier in only some of the groups.
    return where(np.equal(fit.roles[:, fit.numeric_indices], Role.IDENTIFIER), digested, x)
