{# Each public macro returns a FROM item. Its keyword arguments become the SQL function's options. #}

{% macro detect(relation, method="auto") -%}
    {%- set function = duckoutlier._find_function(method, kwargs) if execute else method -%}
    {{ duckoutlier._write_call(function, [relation], kwargs) }}
{%- endmacro %}

{% macro fit(relation) -%}
    {%- do duckoutlier._add_empty_fit_hook() -%}
    {{ duckoutlier._write_call("outlier_fit", [relation], kwargs) }}
{%- endmacro %}

{% macro apply(relation, models) -%}
    {{ duckoutlier._write_call("outlier_apply", [relation, models], kwargs) }}
{%- endmacro %}

{% macro cells(relation, models=none) -%}
    {{ duckoutlier._write_call("outlier_cells", [relation] if models is none else [relation, models], kwargs, "models") }}
{%- endmacro %}

{% macro repair(relation, models=none) -%}
    {{ duckoutlier._write_call("outlier_repair", [relation] if models is none else [relation, models], kwargs, "models") }}
{%- endmacro %}

{% macro summary(relation, models=none) -%}
    {{ duckoutlier._write_call("outlier_summary", [relation] if models is none else [relation, models], kwargs, "models") }}
{%- endmacro %}

{% macro columns(relation, models=none) -%}
    {{ duckoutlier._write_call("outlier_columns", [relation] if models is none else [relation, models], kwargs, "models") }}
{%- endmacro %}

{% macro coefficients(relation) -%}
    {{ duckoutlier._write_call("regression_coefficients", [relation], kwargs) }}
{%- endmacro %}

{# Return the SQL function of `method`, after checking the names in `options`. DuckDB's own error
   would not name a misspelled method or option. #}
{% macro _find_function(method, options) %}
    {% set declarations = run_query(
        "select function, method, unnest(options).name as option from outlier_methods()"
    ) %}
    {% set matches = [] %}
    {% for row in declarations if method | lower in (row["function"], row["method"]) %}
        {% do matches.append(row) %}
    {% else %}
        {% do exceptions.raise_compiler_error(
            'there is no method "' ~ method ~ '". There are ' ~ declarations | map(attribute="method") | unique | join(", ")
        ) %}
    {% endfor %}
    {% set option_names = matches | map(attribute="option") | list %}
    {% for name, value in options.items() if value is not none and name not in option_names %}
        {% do exceptions.raise_compiler_error(
            method ~ ' has no option "' ~ name ~ '". It takes ' ~ option_names | join(", ")
        ) %}
    {% endfor %}
    {% do return(matches[0]["function"]) %}
{% endmacro %}

{# Return a subquery that calls `function`, which takes the names of `relations`. A table is passed by
   its own name. Any other relation is wrapped in a CTE, because a ref can render as a subquery
   (with `where` or --empty), and a view may call the same function.
   `second_parameter` is the name under which the second relation is passed, if it has one.
   The option `accepted` may be a relation too. #}
{% macro _write_call(function, relations, options, second_parameter=none) -%}
{%- set names, ctes = [], [] -%}
{%- set text_options = (
    "columns", "exclude", "group_by", "response", "categorical", "only", "time", "prefix", "through",
    "segments", "accepted_at", "accepted", "key_columns"
) -%}
{%- set has_accepted_relation = options.get("accepted") is not none and options.accepted is not string -%}
{%- for relation in relations + ([options.accepted] if has_accepted_relation else []) -%}
    {%- set cached = execute and relation.schema and not relation.is_cte and load_cached_relation(relation) -%}
    {%- if cached and cached.is_table and cached | string == relation | string -%}
        {%- do names.append(relation | string) -%}
    {%- else -%}
        {%- do names.append("duckoutlier_input_" ~ loop.index) -%}
        {%- do ctes.append(names[-1] ~ " as (select * from " ~ relation ~ ")") -%}
    {%- endif -%}
{%- endfor -%}
{%- set options = dict(options, accepted=names.pop()) if has_accepted_relation else options -%}
(
    {{ "with " ~ ctes | join(", ") if ctes }}
    select * from {{ function }}(
        {%- for name in names %}{{ ", " if not loop.first }}{{ second_parameter ~ " := " if second_parameter and not loop.first }}{{ duckoutlier._write_literal(name) }}{% endfor -%}
        {%- for name, value in options.items() if value is not none -%}
        , {{ adapter.quote(name) }} := {{ duckoutlier._write_literal(value if name in text_options else duckoutlier._parse_number(value)) }}
        {%- endfor -%}
    )
)
{%- endmacro %}

{% macro _write_literal(value) -%}
    {%- if value is string -%}
        '{{ value | replace("'", "''") }}'
    {%- elif value is mapping -%}
        map {{ "{" }}{% for key, item in value.items() %}{{ duckoutlier._write_literal(key | string) }}: {{ duckoutlier._write_literal(item) }}{{ ", " if not loop.last }}{% endfor %}{{ "}" }}
    {%- elif value is iterable -%}
        [{% for item in value %}{{ duckoutlier._write_literal(item) }}{{ ", " if not loop.last }}{% endfor %}]
    {%- elif value is number or value is none -%}
        {{ value }}
    {%- else -%}
        {#- A date or a datetime. -#}
        {{ duckoutlier._write_literal(value | string) }}
    {%- endif -%}
{%- endmacro %}

{# The number that a string spells, or else `value` itself. YAML 1.1 parses 1e-3 as a string, and
   env_var returns only strings. #}
{% macro _parse_number(value) %}
    {% if value is not string %}
        {% do return(value) %}
    {% elif modules.re.fullmatch("[-+]?[0-9]+", value) %}
        {% do return(value | int) %}
    {% elif modules.re.fullmatch("[-+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([eE][-+]?[0-9]+)?", value) %}
        {% do return(value | float) %}
    {% endif %}
    {% do return(value) %}
{% endmacro %}
