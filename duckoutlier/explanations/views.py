"""Declares the table functions that list or repair the suspect cells of `outliers` or of models."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from duckoutlier.core.columns import Column, find_column_indices
from duckoutlier.core.method import ACCEPTANCE_OPTIONS, Method
from duckoutlier.core.options import Option
from duckoutlier.errors import InputError

FILL_OPTION = Option(
    "fill", str, "null", "What a changed cell becomes.", choices=("null", "expected")
)
ALL_SUSPECTS_OPTION = Option(
    "all_suspects",
    bool,
    False,
    "Change every suspect cell, and not only those that are clearly wrong.",
)


class RepairPolicy(NamedTuple):
    """The validated options of `outlier_repair`."""

    fills_expected: bool
    """Whether a changed cell gets its expected value instead of NULL."""
    changes_all_suspects: bool
    column_indices: Collection[int]
    """The source columns that may change."""

    @classmethod
    def from_arguments(
        cls, columns: Sequence[Column], arguments: Mapping[str, Any]
    ) -> "RepairPolicy":
        only = arguments.get("only")
        return cls(
            FILL_OPTION.parse_value(arguments.get(FILL_OPTION.name)) == "expected",
            ALL_SUSPECTS_OPTION.parse_value(arguments.get(ALL_SUSPECTS_OPTION.name)),
            range(len(columns)) if only is None else find_column_indices(columns, "only", only),
        )


def select_fit_options(method: Method, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a view's `arguments` that its detector `method` takes.

    Raises:
        InputError: If an option of the fit is given together with stored `models`.
    """
    options = {
        name: value
        for name, value in arguments.items()
        if value is not None and name in method.parameter_names
    }
    if arguments.get("models") is not None:
        for name in options:
            if name not in ("prefix", *ACCEPTANCE_OPTIONS):
                raise InputError(
                    f"{name} belongs to a fit, and the models have been fitted already"
                )
    return options


@dataclass(frozen=True)
class CellView:
    """A table function that presents a detector's suspect cells."""

    name: str
    alias: str
    description: str
    columns: Mapping[str, str]
    """The SQL type of each column that it adds."""
    options: tuple[Option, ...] = ()
    naming_options: tuple[str, ...] = ("models",)
    """The keys of `NAMING_OPTIONS` that it takes."""

    def derive_method(self, method: Method) -> Method:
        """Return the detector `method` under this view's name, with the options of both."""
        return replace(
            method,
            name=self.name,
            alias=self.alias,
            description=self.description,
            options=(*method.options, *self.options),
            naming_options=(*self.naming_options, *method.naming_options),
            unstorable_reason=(
                "it shows the cells that a fit finds. Fit 'auto', and pass the result as models"
            ),
        )


CELLS_VIEW = CellView(
    "outlier_cells",
    "cells",
    "A row for each suspect cell, with its expected value.",
    {
        "outlier_row": "BIGINT",
        "outlier_column": "VARCHAR",
        "outlier_expected": "DOUBLE",
        "outlier_score": "DOUBLE",
        "outlier_reason": "VARCHAR",
        "outlier_value": "VARCHAR",
        "outlier_expected_text": "VARCHAR",
        "outlier_kind": "VARCHAR",
    },
)
REPAIR_VIEW = CellView(
    "outlier_repair",
    "repair",
    "Every row, with its clearly wrong cells emptied or set to their expected values.",
    {"outlier_reason": "VARCHAR"},
    (FILL_OPTION, ALL_SUSPECTS_OPTION),
    ("models", "only"),
)
