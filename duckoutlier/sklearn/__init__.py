"""scikit-learn estimators that store a fit, and score or repair new rows with it."""

try:
    from duckoutlier.sklearn.detector import OutlierDetector
    from duckoutlier.sklearn.repairer import OutlierRepairer
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'duckoutlier.sklearn needs duckoutlier\'s extra "sklearn". {error}', name=error.name
    ) from error

__all__ = ["OutlierDetector", "OutlierRepairer"]
