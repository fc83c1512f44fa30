{# Fail with the flagged rows if they exceed the fraction `tolerance` of the scored rows. With
   `new_rows` or `models`, also fail if the load is empty, mostly unscored, or lacks a column. #}
{% test no_outliers(
    model, column_name=none, method="auto", columns=none, tolerance=0, prefix="",
    new_rows=none, models=none, accepted=none, key_columns=none
) %}

{%- set tolerance = duckoutlier._parse_number(tolerance) -%}
{%- if tolerance is not number or not 0 <= tolerance < 1 -%}
    {{ exceptions.raise_compiler_error(
        "no_outliers: tolerance must be a share of at least 0 and below 1, such as 0.01, not " ~ tolerance
    ) }}
{%- endif -%}
{%- set flag_column, reason = adapter.quote(prefix ~ "is_outlier"), adapter.quote(prefix ~ "outlier_reason") -%}
{%- set measured_columns = column_name | trim('"') if columns is none and column_name else columns -%}
{%- set options = dict(kwargs, columns=measured_columns) -%}
{%- set accepts_cells = duckoutlier._lists_cells(accepted, key_columns) -%}
{%- set cell_options = {"accepted": accepted, "key_columns": key_columns} if accepts_cells else {} -%}
{%- set accepted_rows = none if accepts_cells else accepted -%}
{%- set is_gate = new_rows is not none or models is not none -%}
{%- if models is not none and execute -%}
    {%- for name, value in dict(options, method=none if method == "auto" else method).items() if value is not none -%}
        {{ exceptions.raise_compiler_error(
            "no_outliers: " ~ name ~ " belongs to a fit, and the models have been fitted already"
        ) }}
    {%- endfor -%}
{%- endif %}

with
{% if is_gate %}
duckoutlier_rows as (
    select *, coalesce({{ duckoutlier._parenthesize(true if new_rows is none else new_rows) }}, false) as duckoutlier_is_new
    from {{ model }}
),
duckoutlier_unaccepted as materialized ({{ duckoutlier._select_not_accepted("duckoutlier_rows", accepted_rows) }}),
duckoutlier_history as (select * exclude (duckoutlier_is_new) from duckoutlier_unaccepted where not duckoutlier_is_new),
duckoutlier_new as (select * exclude (duckoutlier_is_new) from duckoutlier_unaccepted where duckoutlier_is_new),
duckoutlier_models as materialized (
    {% if models is none %}
        {% do duckoutlier._find_function(method, options) if execute %}
        select * from {{ duckoutlier.fit("duckoutlier_history", method=method, **options) }}
    {% else %}
        select * from {{ models }}
    {% endif %}
),
duckoutlier_checked as materialized (
    select * from {{ duckoutlier.apply("duckoutlier_new", "duckoutlier_models", prefix=prefix, **cell_options) }}
),
{% elif accepts_cells and method | lower not in ("auto", "outliers") %}
{#- The other detectors take accepted cells only through their stored fit. #}
{% do duckoutlier._find_function(method, options) if execute %}
duckoutlier_models as materialized (select * from {{ duckoutlier.fit(model, method=method, **options) }}),
duckoutlier_checked as materialized (
    select * from {{ duckoutlier.apply(model, "duckoutlier_models", prefix=prefix, **cell_options) }}
),
{% else %}
duckoutlier_scored as materialized (
    select * from {{ duckoutlier.detect(model, method, prefix=prefix, **dict(options, **cell_options)) }}
),
duckoutlier_checked as materialized ({{ duckoutlier._select_not_accepted("duckoutlier_scored", accepted_rows) }}),
{% endif %}
duckoutlier_flagged as (
    select *
    from duckoutlier_checked
    where {{ flag_column }}
        and (select count_if({{ flag_column }}) > {{ tolerance }} * count({{ flag_column }}) from duckoutlier_checked)
)
select * from duckoutlier_flagged

{% if new_rows is not none and not flags.EMPTY %}
union all by name
select {{ duckoutlier._write_literal("there are no new rows: nothing matches " ~ new_rows) }} as {{ reason }}
where not exists (from duckoutlier_rows where duckoutlier_is_new)
{% endif %}

{% if is_gate %}
union all by name
select format(
    '{:,} of {:,} new rows cannot be judged: {}',
    count(*) - count({{ flag_column }}), count(*), mode({{ reason }}) filter ({{ flag_column }} is null)
) as {{ reason }}
from duckoutlier_checked
having 2 * count({{ flag_column }}) < count(*)

union all by name
select message as {{ reason }} from ({{ duckoutlier._select_emptied_columns(options) }})
{% endif %}

{% endtest %}


{# Return a SELECT of a message for each column that is NULL in all new rows and used to be filled:
   at least `min_filled_fraction` of the earlier rows have a value, and the probability that all new
   rows lack one by chance is below `max_p_value`. Without earlier rows, every column that the models
   measure counts as filled. #}
{% macro _select_emptied_columns(options) %}
    {%- set min_filled_fraction, max_p_value = 0.1, 0.001 -%}
    {%- set names = {} -%}
    {%- for option in ("columns", "response", "group_by", "exclude") -%}
        {%- set value = options.get(option) or [] -%}
        {%- do names.update({option: ([value] if value is string else value) | map("lower") | list}) -%}
    {%- endfor -%}
    with
    {% for part in ("new", "history") %}
    {{ part }}_counts as (
        select *, (select count(*) from duckoutlier_{{ part }}) as total
        from (select count(columns(*)) from duckoutlier_{{ part }}) unpivot (filled for name in (columns(*)))
    ),
    {% endfor %}
    compared as (
        select name, added.total, if(
            earlier.total > 0,
            earlier.filled::double / earlier.total,
            (name in (select unnest(columns('columns$')) from duckoutlier_models))::double
        ) as filled_fraction
        from new_counts as added join history_counts as earlier using (name)
        where added.filled = 0
    )
    select format('{} is empty in all {:,} new rows, and used to be filled', name, total) as message
    from compared
    where filled_fraction >= {{ min_filled_fraction }} and pow(1 - filled_fraction, total) < {{ max_p_value }}
        and not list_contains({{ duckoutlier._write_literal(names["exclude"]) }}, lower(name))
        {% if names["columns"] -%}
        and list_contains({{ duckoutlier._write_literal(names["columns"] + names["response"] + names["group_by"]) }}, lower(name))
        {%- endif %}
{% endmacro %}
