name: duckoutlier
version: 0.2.0
config-version: 2
require-dbt-version: [">=1.10.5", "<2.0.0"]
macro-paths: [macros]
