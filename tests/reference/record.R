# Records R's results for the reference data sets, as results/NAME.json beside this script.
#
#     Rscript tests/reference/record.R [DATA_DIRECTORY]
#
# DATA_DIRECTORY holds hcvdat0.csv and boq.csv, which no package provides. Without it, their results
# are left as they are. README.md describes the data sets and the output.

suppressMessages({
  library(robustbase)
  library(rrcov)
})

# The tightest tolerance in the tests is 1e-9, relative.
SIGNIFICANT_DIGITS <- 12
# Seeds for the searches at their default size, and for the long searches of LONG_SEARCH_STARTS.
DEFAULT_SEARCH_SEEDS <- 1:10
LONG_SEARCH_SEEDS <- 1:3
LONG_SEARCH_STARTS <- 10000
# Admits the 4.5 million subsets of delivery, which take most of this script's time.
MAX_EXHAUSTIVE_SUBSET_COUNT <- 5e6
# The quantile level of every cutoff: duckoutlier's default alpha is 0.025.
CUTOFF_LEVEL <- 0.975
# Two columns have the same R squared on each other, up to rounding. The first one is the response.
R_SQUARED_TIE_TOLERANCE <- 1e-11

# Each data set's package (none for a CSV file) and its response (none if it has no regression).
# By default, the predictors are the other numeric columns, and the column sets are all numeric
# columns ("all") and the predictors ("x").
HCV_LABORATORY_COLUMNS <- c("ALB", "ALP", "ALT", "AST", "BIL", "CHE", "CHOL", "CREA", "GGT", "PROT")
DATA_SETS <- list(
  boq = list(response = "manh"),
  bushfire = list(package = "robustbase"),
  coleman = list(package = "robustbase", response = "Y"),
  hbk = list(package = "robustbase", response = "Y"),
  hcvdat0 = list(
    response = "ALT",
    column_sets = list(all = c("Age", HCV_LABORATORY_COLUMNS), x = HCV_LABORATORY_COLUMNS),
    estimators = "ols"
  ),
  longley = list(package = "datasets", response = "Employed"),
  milk = list(package = "robustbase"),
  penguins = list(
    package = "palmerpenguins",
    response = "body_mass_g",
    predictors = c("flipper_length_mm", "species", "sex"),
    column_sets = list(),
    estimators = c("ols", "mm")
  ),
  stackloss = list(package = "datasets", response = "stack.loss"),
  starsCYG = list(package = "robustbase", response = "log.light"),
  wood = list(package = "robustbase", response = "y"),
  delivery = list(package = "robustbase", response = "delTime")
)

# Returns the 1-based indices where `mask` is true. I() keeps a single index a JSON array.
find_rows <- function(mask) I(unname(which(mask)))

compute_log_determinant <- function(scatter) as.numeric(determinant(scatter)$modulus)

# Returns the result of `fit()` under each of `seeds`.
fit_with_seeds <- function(seeds, fit) {
  lapply(seeds, function(seed) {
    set.seed(seed)
    fit()
  })
}

select_minimum <- function(fits, criterion) fits[[which.min(sapply(fits, criterion))]]

# Distance methods and MLRSB. `x` is a numeric matrix of complete rows.

# MLRSB (Thanwisset and Srisodaphol 2023), with one lm() for each column on the rows inside all
# boxplot fences.
record_mlrsb <- function(x) {
  quartiles <- apply(x, 2, quantile, c(0.25, 0.75))
  whisker_length <- 1.5 * (quartiles[2, ] - quartiles[1, ])
  lower_fence <- quartiles[1, ] - whisker_length
  upper_fence <- quartiles[2, ] + whisker_length
  is_inlier <- apply(x, 1, function(row) all(row >= lower_fence & row <= upper_fence))
  inliers <- x[is_inlier, ]
  # A column that is constant among the inliers is never the response, and has slope 0.
  candidates <- which(apply(inliers, 2, var) > 0)
  fits <- lapply(candidates, function(j) lm(inliers[, j] ~ inliers[, -j]))
  r_squared <- sapply(fits, function(fit) summary(fit)$r.squared)
  best <- which(r_squared >= max(r_squared) - R_SQUARED_TIE_TOLERANCE)[1]
  response <- candidates[best]
  coefficients <- coef(fits[[best]])
  coefficients[is.na(coefficients)] <- 0
  residuals <- drop(x[, response] - cbind(1, x[, -response]) %*% coefficients)
  cutoff <- max(abs(residuals[is_inlier]))
  list(
    response = colnames(x)[response], r2 = r_squared[best], n_inliers = sum(is_inlier),
    lower_fence = lower_fence, upper_fence = upper_fence, coef = coefficients,
    residuals = residuals, cutoff = cutoff, flagged = find_rows(abs(residuals) > cutoff)
  )
}

record_mahalanobis <- function(x) {
  d2 <- mahalanobis(x, colMeans(x), cov(x))
  list(d2 = d2, flagged = find_rows(d2 > qchisq(CUTOFF_LEVEL, ncol(x))))
}

record_mcd <- function(x) {
  # covMcd warns of an exact fit, which the result records.
  default_fits <- fit_with_seeds(DEFAULT_SEARCH_SEEDS, function() suppressWarnings(covMcd(x)))
  if (!is.null(default_fits[[1]]$singularity)) {
    return(list(h = default_fits[[1]]$quan, singular = default_fits[[1]]$singularity$kind))
  }
  long_fits <- fit_with_seeds(LONG_SEARCH_SEEDS, function() covMcd(x, nsamp = LONG_SEARCH_STARTS))
  compute_criterion <- function(fit) compute_log_determinant(cov(x[fit$best, ]))
  fit <- select_minimum(c(long_fits, default_fits), compute_criterion)
  list(
    h = fit$quan, logdet = compute_criterion(fit),
    logdet_default_500 = sapply(default_fits, compute_criterion),
    cov = fit$cov, d2 = mahalanobis(x, fit$center, fit$cov)
  )
}

record_mve <- function(x) {
  # The ellipsoid with the best subset's mean and covariance that covers h rows, up to a constant.
  compute_log_volume <- function(fit) {
    subset <- x[fit@best, ]
    squared_radius <- sort(mahalanobis(x, colMeans(subset), cov(subset)))[fit@quan]
    (compute_log_determinant(cov(subset)) + ncol(x) * log(squared_radius)) / 2
  }
  fits <- fit_with_seeds(LONG_SEARCH_SEEDS, function() CovMve(x, nsamp = LONG_SEARCH_STARTS))
  fit <- select_minimum(fits, compute_log_volume)
  list(h = fit@quan, log_volume = compute_log_volume(fit), d2 = getDistance(fit))
}

# The MCD and MVV optima over all subsets of `h` rows. MVV minimizes trace(S^2) of the covariance S.
record_exhaustive_optima <- function(x, h) {
  subsets <- combn(nrow(x), h)
  # Centered, so that the covariance from sums of products loses no digits. cov() is slower.
  centered <- unname(scale(x, scale = FALSE))
  criteria <- vapply(seq_len(ncol(subsets)), function(index) {
    subset <- centered[subsets[, index], ]
    scatter <- (crossprod(subset) - tcrossprod(.colSums(subset, h, ncol(x))) / h) / (h - 1)
    c(determinant.matrix(scatter)$modulus, sum(scatter^2))
  }, numeric(2))
  list(
    mcd_logdet = compute_log_determinant(cov(x[subsets[, which.min(criteria[1, ])], ])),
    mvv_best = subsets[, which.min(criteria[2, ])]
  )
}

record_column_set <- function(columns, data) {
  x <- as.matrix(data[columns])
  result <- list(
    columns = columns, chi2_975 = qchisq(CUTOFF_LEVEL, ncol(x)), mlrsb = record_mlrsb(x),
    mahalanobis = record_mahalanobis(x), mcd = record_mcd(x), mve = record_mve(x)
  )
  h <- (nrow(x) + ncol(x) + 1) %/% 2
  if (is.null(result$mcd$singular) && choose(nrow(x), h) <= MAX_EXHAUSTIVE_SUBSET_COUNT) {
    result$exhaustive <- record_exhaustive_optima(x, h)
  }
  result
}

# Regression. `model` is a formula on the data frame `data`.

record_rule <- function(z, cutoff) list(z = z, cutoff = cutoff, flagged = find_rows(z > cutoff))

# The two rules of Doulah and Islam (2018) on absolute residuals, as docs/methods.md defines them.
record_mad_rule <- function(absolute_residuals) {
  # The paper rounds qnorm(0.75) to 0.6745.
  scale <- mad(absolute_residuals, constant = 1 / 0.6745)
  z <- (absolute_residuals - median(absolute_residuals)) / scale
  record_rule(z, sqrt(qchisq(CUTOFF_LEVEL, 1)))
}

record_harmonic_mean_rule <- function(absolute_residuals) {
  degrees_of_freedom <- length(absolute_residuals) - 1
  deviations <- absolute_residuals - 1 / mean(1 / absolute_residuals)
  z <- deviations / sqrt(sum(deviations^2) / degrees_of_freedom)
  record_rule(z, qt(CUTOFF_LEVEL, degrees_of_freedom))
}

record_coefficients <- function(fit) {
  fit_summary <- summary(fit)
  table <- fit_summary$coefficients
  list(
    estimate = table[, 1], std_error = table[, 2], p_value = table[, 4],
    r_squared = fit_summary$r.squared
  )
}

record_ols <- function(model, data) {
  fit <- lm(model, data)
  c(record_coefficients(fit), list(
    residuals = residuals(fit), hatvalues = hatvalues(fit), rstandard = rstandard(fit),
    rstudent = rstudent(fit), dffits = dffits(fit), dfbetas = dfbetas(fit),
    cooks_distance = cooks.distance(fit), mad_rule = record_mad_rule(abs(residuals(fit))),
    hm_rule = record_harmonic_mean_rule(abs(residuals(fit)))
  ))
}

record_mm <- function(model, data) {
  fits <- fit_with_seeds(DEFAULT_SEARCH_SEEDS, function() lmrob(model, data))
  fit <- select_minimum(fits, function(fit) fit$scale)
  c(record_coefficients(fit), list(scale = fit$scale, residuals = residuals(fit)))
}

record_lts <- function(model, data) {
  response <- model.response(model.frame(model, data))
  compute_trimmed_squares <- function(fit) {
    raw_residuals <- response - model.matrix(model, data) %*% fit$raw.coefficients
    sum(sort(raw_residuals^2)[seq_len(fit$quan)])
  }
  fits <- fit_with_seeds(LONG_SEARCH_SEEDS, function() {
    ltsReg(model, data, nsamp = LONG_SEARCH_STARTS, mcd = FALSE)
  })
  fit <- select_minimum(fits, compute_trimmed_squares)
  cutoff <- sqrt(qchisq(CUTOFF_LEVEL, 1))
  c(record_coefficients(fit), list(
    h = fit$quan, trimmed_squares = compute_trimmed_squares(fit), scale = fit$scale,
    residuals = residuals(fit), flagged = find_rows(abs(residuals(fit)) / fit$scale > cutoff)
  ))
}

ESTIMATORS <- list(ols = record_ols, mm = record_mm, lts = record_lts)

# Input and output.

load_complete_rows <- function(name, package, data_directory) {
  if (is.null(package)) {
    table <- read.csv(file.path(data_directory, paste0(name, ".csv")))
    table$X <- NULL # the unnamed row number column of hcvdat0.csv
  } else {
    loaded <- new.env()
    data(list = name, package = package, envir = loaded)
    table <- as.data.frame(loaded[[name]])
  }
  table[complete.cases(table), ]
}

get_versions <- function(data_package) {
  packages <- setdiff(c("robustbase", "rrcov", data_package), "datasets")
  versions <- sapply(packages, packageDescription, fields = "Version", simplify = FALSE)
  c(list(R = as.character(getRversion())), versions)
}

record_data_set <- function(spec, data) {
  result <- list(versions = get_versions(spec$package), n = nrow(data))
  numeric_columns <- names(Filter(is.numeric, data))
  column_sets <- list(all = numeric_columns)
  if (!is.null(spec$response)) {
    predictors <- spec$predictors %||% setdiff(numeric_columns, spec$response)
    result$response <- spec$response
    result$predictors <- I(predictors)
    for (estimator in spec$estimators %||% names(ESTIMATORS)) {
      result[[estimator]] <- ESTIMATORS[[estimator]](reformulate(predictors, spec$response), data)
    }
    if (length(predictors) > 1) column_sets$x <- predictors
  }
  c(result, lapply(spec$column_sets %||% column_sets, record_column_set, data))
}

main <- function() {
  data_directory <- commandArgs(trailingOnly = TRUE)[1]
  script_path <- sub("^--file=", "", grep("^--file=", commandArgs(), value = TRUE))
  output_directory <- file.path(dirname(script_path), "results")
  dir.create(output_directory, showWarnings = FALSE)
  for (name in names(DATA_SETS)) {
    spec <- DATA_SETS[[name]]
    if (is.null(spec$package) && is.na(data_directory)) {
      message(name, ": skipped, since no DATA_DIRECTORY was given")
      next
    }
    result <- record_data_set(spec, load_complete_rows(name, spec$package, data_directory))
    output_path <- file.path(output_directory, paste0(name, ".json"))
    jsonlite::write_json(result, output_path, auto_unbox = TRUE, digits = I(SIGNIFICANT_DIGITS))
    message(name, ": recorded")
  }
}

main()
