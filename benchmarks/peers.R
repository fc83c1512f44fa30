# Times one of R's functions on a file of doubles, and writes its flags.
# Arguments: method, input file, rows, columns, output file. Prints the best time in seconds.
suppressMessages({library(robustbase); library(rrcov)})
arguments <- commandArgs(trailingOnly = TRUE)
row_count <- as.integer(arguments[3])
column_count <- as.integer(arguments[4])
x <- matrix(readBin(arguments[2], "double", row_count * column_count), row_count)
cutoff <- qchisq(0.975, column_count)
flag_rows <- switch(arguments[1],
  mcd = function() covMcd(x)$mah > cutoff,
  mcd_groups = function() {
    group <- seq_len(row_count) %% 300
    unsplit(lapply(split(seq_len(row_count), group), function(i) covMcd(x[i, ])$mah > cutoff), group)
  },
  mve = function() getDistance(CovMve(x)) > cutoff,
  influence = function() influence.measures(lm(x[, 1] ~ x[, -1]))$infmat[, "cook.d"] > 4 / row_count
)
set.seed(1)
times <- c()
while (length(times) < 10 && sum(times) < 8) times <- c(times, system.time(flags <- flag_rows())[[3]])
writeBin(as.raw(flags), arguments[5])
cat(min(times))
