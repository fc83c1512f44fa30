{# Return a SELECT of the `rows` that `accepted` does not match. `accepted` is a SQL predicate, or a
   relation that is joined on the columns that it shares with `rows`. #}
{% macro _select_not_accepted(rows, accepted) -%}
    {%- if accepted is string or accepted is boolean -%}
        select * from {{ rows }} where {{ duckoutlier._parenthesize(accepted) }} is not true
    {%- elif accepted is none or duckoutlier._is_empty(accepted) -%}
        select * from {{ rows }}
    {%- elif accepted is sequence and accepted is not mapping -%}
        {{ exceptions.raise_compiler_error("accepted takes a predicate or a ref, not the list " ~ accepted) }}
    {%- else -%}
        select * from {{ rows }} natural anti join (select * from {{ accepted }})
    {%- endif -%}
{%- endmacro %}

{# dbt types the columns of a seed without rows as integers, which dates cannot be compared with. #}
{% macro _is_empty(relation) %}
    {% do return(duckoutlier._is_stored(relation) and not run_query("select 1 from " ~ relation ~ " limit 1").rows) %}
{% endmacro %}

{% macro _is_stored(relation) %}
    {% do return(execute and relation.schema and not relation.is_cte and load_relation(relation)) %}
{% endmacro %}

{# Return whether `accepted` is a relation of cells, and not a predicate or a relation of row keys.
   An ephemeral model cannot be inspected, so only `key_columns` marks it as a relation of cells. #}
{% macro _lists_cells(accepted, key_columns) %}
    {% if accepted is not mapping %}
        {% if key_columns is not none and execute %}
            {% do exceptions.raise_compiler_error("key_columns needs a ref to accepted cells in accepted") %}
        {% endif %}
        {% do return(false) %}
    {% elif key_columns is not none or not duckoutlier._is_stored(accepted) %}
        {% do return(key_columns is not none) %}
    {% endif %}
    {% set names = adapter.get_columns_in_relation(accepted) | map(attribute="name") | map("lower") | list %}
    {% for name in names if name.endswith("outlier_column") and name.removesuffix("column") ~ "value" in names %}
        {% do return(true) %}
    {% endfor %}
    {% do return(false) %}
{% endmacro %}

{# Wrap the user's `sql` in parentheses. The line break ends a trailing comment. #}
{% macro _parenthesize(sql) -%}
({{ sql }}
)
{%- endmacro %}
