{# Fail with each incident that is open, or that reaches into the `latest` checked periods, and print
   its reason. Also fail if no period can be checked. #}
{% test no_period_outliers(
    model, column_name=none, columns=none, through=none, latest=1, accepted=none, prefix="", static=false
) %}

{%- set latest = duckoutlier._parse_number(latest) -%}
{%- if latest is not number or latest is boolean or latest < 1 or latest % 1 != 0 -%}
    {{ exceptions.raise_compiler_error(
        "no_period_outliers: latest must be a whole number of periods, at least 1, not " ~ latest
    ) }}
{%- endif -%}
{%- if static is not boolean -%}
    {{ exceptions.raise_compiler_error("no_period_outliers: static must be true or false, not " ~ static) }}
{%- endif -%}
{%- set group_by = kwargs.get("group_by") or [] -%}
{%- set group_names = [group_by] if group_by is string else group_by -%}
{%- set period, reason = adapter.quote(prefix ~ "period"), adapter.quote(prefix ~ "outlier_reason") -%}
{%- set measured_columns = column_name | trim('"') if columns is none and column_name else columns -%}
{#- The period that contains the current time is still being filled, and is not checked. -#}
{%- set through = "now()" if through is none and not static else through -%}
{#- `band` is an option of period_outliers that changes no verdict. -#}
{%- set options = dict(
    kwargs, columns=measured_columns, through=duckoutlier._evaluate_time(through), prefix="duckoutlier_", band=none
) -%}
{%- do duckoutlier._find_function("period_incidents", options) if execute %}

with duckoutlier_results as materialized (
    select *, row_number() over () as duckoutlier_incident_id
    from {{ duckoutlier._write_call("duckoutlier_period_gate", [model], options) }}
),
duckoutlier_incidents as (
    select *, {{ duckoutlier._name_incident_columns(prefix, group_names) }}
    from duckoutlier_results
    where duckoutlier_kind is not null and duckoutlier_later_period_count < {{ latest }}
),
duckoutlier_incident_periods as materialized (
    select
        *,
        unnest(duckoutlier_periods) as {{ period }},
        duckoutlier_later_period_count + len(duckoutlier_periods) - generate_subscripts(duckoutlier_periods, 1)
            as duckoutlier_age
    from duckoutlier_incidents
),
{#- To accept one period of an incident accepts all of it. A missing load is the exception: an
    accepted holiday must not excuse an outage that follows it. #}
duckoutlier_unaccepted as (
    select duckoutlier_incident_id
    from ({{ duckoutlier._select_not_accepted("duckoutlier_incident_periods", accepted) }})
    group by duckoutlier_incident_id
    having if(
        any_value(duckoutlier_kind) = 'missing_load',
        min(duckoutlier_age) < {{ latest }},
        count(*) = any_value(len(duckoutlier_periods))
    )
),
duckoutlier_failures as materialized (
    select columns(lambda name: not starts_with(name, 'duckoutlier_')), duckoutlier_started_at as {{ period }}
    from duckoutlier_incidents semi join duckoutlier_unaccepted using (duckoutlier_incident_id)
    {% if not flags.EMPTY %}
    union all by name
    select 'no period can be judged: ' || coalesce(mode(duckoutlier_reason), 'there are no rows') as {{ reason }}
    from duckoutlier_results
    having count(*) filter (duckoutlier_reason is null) = 0
    {% endif %}
)
select *
from duckoutlier_failures
where duckoutlier_log_incident(concat_ws(
    ': ',
    {{ duckoutlier._write_literal(model.identifier or model | string) }},
    {%- for name in group_names %}
    {{ duckoutlier._write_literal(name ~ " ") }} || {{ adapter.quote(name | replace('"', '""')) }}::varchar,
    {%- endfor %}
    {{ reason }}
))

{% endtest %}


{# Return the SELECT list that gives an incident the column names of period_incidents and of
   period_outliers. A group column takes precedence over a column of the same name. #}
{% macro _name_incident_columns(prefix, group_names) -%}
    {%- set columns = {
        "started_at": "duckoutlier_started_at", "ended_at": "duckoutlier_ended_at",
        "metric": "duckoutlier_metric", "kind": "duckoutlier_kind", "value": "duckoutlier_value",
        "segment_column": "duckoutlier_segment_column", "segment_value": "duckoutlier_segment_value",
        "row_filter": "duckoutlier_row_filter", "is_outlier": "true",
        "outlier_score": "duckoutlier_score", "outlier_cutoff": "1.0::double",
        "outlier_reason": "duckoutlier_reason", "outlier_expected": "duckoutlier_expected"
    } -%}
    {%- for name, value in columns.items() if (prefix ~ name) | lower not in group_names | map("lower") -%}
        {{ value }} as {{ adapter.quote(prefix ~ name) }}{{ ", " if not loop.last }}
    {%- endfor -%}
{%- endmacro %}


{# Return `time` as text. It is a date, a timestamp, or a SQL expression for one. #}
{% macro _evaluate_time(time) %}
    {% if time is none or not execute %}
        {% do return(none) %}
    {% elif modules.re.match("\\d{4}-\\d", time | string) %}
        {% do return(time | string) %}
    {% endif %}
    {% do return(run_query("select " ~ duckoutlier._parenthesize(time) ~ "::varchar")[0][0] or "NULL") %}
{% endmacro %}
