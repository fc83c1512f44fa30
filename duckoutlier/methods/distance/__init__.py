"""Methods that score a row by its Mahalanobis distance from a classical or robust estimate."""
