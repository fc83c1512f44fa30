# Times lmrob or ltsReg on a file of doubles whose first column is the response, and writes the
# flags. Arguments: method, input file, rows, columns, output file. Prints the best time in seconds.
suppressMessages(library(robustbase))
arguments <- commandArgs(trailingOnly = TRUE)
row_count <- as.integer(arguments[3])
column_count <- as.integer(arguments[4])
table <- matrix(readBin(arguments[2], "double", row_count * column_count), row_count)
y <- table[, 1]
x <- table[, -1]
fit_model <- switch(arguments[1], mm = function() lmrob(y ~ x), lts = function() ltsReg(x, y))
set.seed(1)
times <- c()
while (length(times) < 20 && sum(times) < 4) times <- c(times, system.time(fit <- fit_model())[[3]])
writeBin(as.raw(abs(residuals(fit)) / fit$scale > qnorm(0.9875)), arguments[5])
cat(min(times))
