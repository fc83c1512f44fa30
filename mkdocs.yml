site_name: duckoutlier
site_description: Multivariate outlier detection as a DuckDB query
site_dir: build/site
# Link to page.html, so that the built site also works without a web server.
use_directory_urls: false

theme:
  name: readthedocs
  # The theme would load highlight.js from a CDN.
  highlightjs: false

extra_css:
  - tables.css

exclude_docs: |
  *.py
  __pycache__/

# `mkdocs build --strict` fails on any warning.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - Check one table: first-table.md
      - Query in SQL: sql.md
      - Use Python and notebooks: notebooks.md
      - Use the command line: command-line.md
      - Audit a database: audit.md
      - Review a report: report.md
      - Read files and frames: files.md
      - Accept reviewed cells: accepted.md
      - Use scikit-learn: scikit-learn.md
      - Test data in dbt: dbt.md
      - Store and export models: models.md
      - Fit regressions: regression.md
      - Monitor time series: series.md
      - Get one alert for each incident: incidents.md
      - Run on Spark: spark.md
  - Methods:
      - Choosing a method: methods.md
      - How outliers works: outliers.md
      - Texts, codes and order: text-checks.md
      - Comparison with the papers: papers.md
  - Reference:
      - SQL: reference/sql.md
      - Python: reference/python.md
      - dbt: reference/dbt.md
      - Command line: reference/command-line.md
  - Internals:
      - Speed and memory: performance.md
      - Architecture: architecture.md
