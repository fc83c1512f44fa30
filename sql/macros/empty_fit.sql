{# `--empty` would leave an incremental model of a fit as a table without rows. is_incremental()
   would then be true in every later run, and a model that fits once would never fit. dbt rebuilds
   an incremental model whose relation is a view, so a post-hook replaces that table by a view.

   Flags can differ between parsing and running, so only the hook itself reads flags.EMPTY. #}
{% macro _add_empty_fit_hook() %}
    {% if not execute and model.resource_type == "model" %}
        {% do config(post_hook=after_commit("{{ duckoutlier._replace_empty_fit() }}")) %}
    {% endif %}
{% endmacro %}

{% macro _replace_empty_fit() %}
    {% set is_candidate = execute and flags.EMPTY and model.config.materialized == "incremental" %}
    {% set is_table = run_query(
        "select 1 from duckdb_tables() where [database_name, schema_name, table_name] = "
        ~ duckoutlier._write_literal([this.database, this.schema, this.identifier])
    ).rows if is_candidate %}
    {% if is_table and not run_query("select 1 from " ~ this ~ " limit 1").rows %}
        {% set columns = run_query("describe " ~ this) %}
        drop table {{ this }};
        create view {{ this }} as select
        {% for column in columns %}
            null::{{ column["column_type"] }} as "{{ column["column_name"] | replace('"', '""') }}",
        {% endfor %}
        where false
    {% endif %}
{% endmacro %}
