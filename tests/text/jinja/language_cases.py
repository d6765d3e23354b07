"""Small templates, by topic. Python's Jinja supplies the expected output."""

VARIABLES = {
    "messages": [
        {"role": "system", "content": " Be brief. "},
        {"role": "user", "content": "{{ 7 * 7 }} {% if %}"},
        {"role": "assistant", "content": " Héllo\n"},
        {"role": "user", "content": "Bye"},
    ],
    "word": "Straße 日本🙂",
    "numbers": [3, 1, 2],
    "data": {"b": [1, 2.5, None], "a": {"é": "<'\">\n\x01\x7f🙂"}, "C": True, "e": {}, "f": []},
    "schema": {"items": 1, "pop": 2, "type": "array"},
    "big": 2**64 - 1,
}


def printed(*expressions):
    return ["{{ " + expression + " }}" for expression in expressions]


WHITE_SPACE = [
    "",
    "a\n\n",
    "a\r\n  {% if true %}\r\n b\rc {{ 'd\r\ne' }}\r\n\t{% endif %}\r\n\r\n",
    "  {% if true %}  \n  {{ 1 }}\n x {% endif %}\ny",
    "a \n {%- if true -%} \n b \u00a0\n {{- 1 -}} \n c {%+ endif +%}\n d",
    "a\n  {%+ if true %}\n  {% endif %}  {% if true %}b{% endif %}",
    "a\n  {# one #}\n  {#- two -#}  b {#+ {{ three }} +#}\nc{##}{#-#} d",
    "{{ 1 }}  {% if true %}b{% endif %}{{ 2 }}\n  {{+ 3 }}",
    "  {% raw %}\n {{ a }} {% b %}\n  {% endraw %}\nc {%- raw -%} d {%- endraw -%} e",
    "{ a } }} %} #} {",
]

LITERALS = printed(
    r"""'a\n\t\\\'\"\x41\101\0\u00e9\U0001f642\d\é' "b" '}}' '%}'""",
    "1_000, 1.50, 1e3, 1E-7, 1.5e+20, 0.0001, 0.00001, 1e15, 1e16, -0.0, 0.1 + 0.2, big",
    "true, True, false, none, None, nothing, (), (1,), [1, 2,], {'a': {'b': 1}}, {1: 2, 1.0: 3}",
    r"""["it's", 'say "a"', '\'"', '\u00a0\u200b\x7fé\U000e0001']""",
    "data",
    "data.keys(), data.values(), schema.items()",
)

OPERATORS = printed(
    "1 + 2 * 3 - 4, 7 / 2, 7 // 2, -7 // 2, -7 % 3, 7 % -3, 7.5 // 2, -7.5 % 2, true + true",
    "2 ** 3 ** 2, 2 ** -1, -numbers[0], +true, --1, big + 1, -numbers[0] | abs",
    "'a' + 'b' ~ 1 ~ none ~ nothing, 'ab' * 2, 2 * [1], 'a' * -1, [1] + [2], (1,) + (2,)",
    "'<' + ' a ' | trim + '>'",
    "1 < 2 < 3, 1 < 3 < 2, 'a' < 'b', [1, 2] <= [1, 2], [1] < [1, 0], 2 >= 2.0, 'é' > 'z'",
    "1 == 1.0, 1 == true, 1 == '1', [1] == (1,), {'a': 1, 'b': 2} == {'b': 2, 'a': 1}",
    "nothing == nowhere, nothing == none, nothing != '', not 1 == 2",
    "'ß' in word, '' in '', 2 in numbers, 'a' in data, 1 not in data, 1 in nothing",
    "0 or 'a', 1 and [], '' or none, false and nothing.x, 1 if 0 else 2 if 0 else 3, 1 if 0",
    "word[4], word[-1], word[20], numbers[-1], numbers[3], numbers.0, [[1, 2]].0.1, none.a",
    "word[2:-1], word[::-1], word[-100:3], word[5:2], word[8:1:-3], word[:none]",
    "numbers[1:], numbers[::-1], numbers[:-5], numbers[::2], (1, 2)[1:], numbers[5::-1]",
    "schema['items'], schema.items is callable, schema.pop, schema['pop'], data['get']('C')",
    "'%s %r %d%% %5.2f|%-4s|%03d|%.2s' % (none, 'a', 2.9, 1, 'é', 7, word), '%s' % [1]",
    "'<' + '<' | safe + '\"&', '<' ~ '<' | safe, ('<' | safe | trim | string)[0] + '<'",
)

STATEMENTS = [
    "{% if 0 %}a{% elif '' %}b{% elif [0] %}c{% else %}d{% endif %}",
    "{% for n in numbers %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first,"
    " loop.last, loop.length, loop.previtem, loop.nextitem, loop.cycle('a', 'b') }}{% endfor %}",
    "{% for n in numbers if n > 1 %}{{ n, loop.index, loop.last, loop.length }}{% endfor %}",
    "{% set s = namespace(n=0) %}{% for n in numbers if s.n < 1 %}{% set s.n = n %}a{% endfor %}",
    "{% for c in word %}{{ c }},{% endfor %}{% for k in data %}{{ k }}{% endfor %}",
    "{% for a, (b, c) in [(1, 'xy')] %}{{ c, b, a }}{% endfor %}",
    "{% for a in nothing %}a{% else %}b{% endfor %}{% for a in 1, 2 %}c{% else %}d{% endfor %}",
    "{% for a in [1] %}{% break %}{% else %}b{% endfor %}",
    "{% for a in range(9) %}{% if a is odd %}{% continue %}{% elif a > 4 %}{% break %}{% endif %}"
    "{% for b in 'xy' %}{{ loop.index }}{% break %}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% set a = 0 %}{% for n in numbers %}{{ a }}{% set a = n %}{{ a }}{% endfor %}{{ a, n }}",
    "{% if true %}{% set a, b = 1, 2 %}{% endif %}{{ a, b }}{% set word = word[0] %}{{ word }}",
    "{% for n in [1] %}{{ word }}{% endfor %}{% set word = 1 %}{{ word }}",
    "{% for n in [1] %}{{ word }}{% endfor %}{% if true %}{% set word = 1 %}{% endif %}",
    "{% set s = namespace({'a': 1}, b=[]) %}{% set s.b = s.b + [s.a] %}{{ s.b, s['a'], s.c }}",
    "{% set a | upper | trim %} x{% set b = 1 %} {% endset %}{{ a, b }}",
    "{% filter replace('a', 'b') | upper %}a{{ 1 }}{% endfilter %}",
    "{% with a = 1, word = word[0] %}{{ a, word }}{% endwith %}{{ a }}",
    "{% generation %}{% set a = 1 %}{{ a }}{% endgeneration %}{{ a }}",
    "{% macro m(a, b=a ~ '!', c=none) %}{{ a, b, c }}{% endmacro %}{{ m() + m(1, c=2) | upper }}",
    "{% macro m(n) %}{{ n }}{{ m(n - 1) if n }}{% endmacro %}{{ m(20) }}",
    "{% macro m() %}{{ a, n }}{% endmacro %}{% set a = 1 %}{% for n in [2] %}{{ m() }}{% endfor %}",
    "{% macro m(a) %}{{ a, varargs, kwargs }}{% endmacro %}{{ m(*numbers, **{'k': 1}) }}",
    "{% macro m(s) %}{% set s.a = 2 %}{% endmacro %}{% set s = namespace() %}{{ m(s) }}{{ s.a }}",
    "{% macro m(a) %}<{{ caller(a) }}>{% endmacro %}{% call(b) m(1) %}{{ b + 1 }}{% endcall %}",
]

FILTERS = printed(
    "data | tojson",
    "data | tojson(indent=2)",
    "data | tojson(indent='\t', sort_keys=true, ensure_ascii=true)",
    "data | tojson(separators=(',', ':')), [1] | tojson(indent=0), {1: (2,), none: big} | tojson",
    r"' \u2003a\x1f\n' | trim, 'xxaxy' | trim('xy'), none | trim, nothing | trim, [1] | string",
    "word | length, numbers | count, data | length, nothing | length",
    "word | upper, 'ÉΣ ΟΔΟΣ İ' | lower, 'éA b' | capitalize, \"it's a-b (cD)\" | title",
    "'aaa' | replace('a', 'b', 2), 'aé' | replace('', '-'), 121 | replace(1, none)",
    r"'a\n\nb\r\nc\n' | indent, 'a\n\nb' | indent('>', true, true), '' | indent(2, first=true)",
    "'%s-%s' | format(1, 'a'), '<&>' | e, '<' | safe | escape",
    "nothing | default('a'), none | default('a'), '' | d('a', true), nothing | default",
    "'12' | int, ' -3.9 ' | int, 'x' | int(7), none | int, 2.9 | int, true | int, '0x10' | int",
    "'1e3' | float, 2 | float, [] | float, 'inf' | float, 'nan' | float | tojson, -2.5 | abs",
    "2.5 | round, 2.675 | round(2), 3 | round, 1.21 | round(1, 'ceil'), -1.5 | round(0, 'floor')",
    "numbers | first, numbers | last, word | last, data | first, [] | first, nothing | last",
    "numbers | join, numbers | join(', '), messages | join('/', attribute='role'), word | list",
    "numbers | sort, ['b', 'A', 'a'] | sort(reverse=true), ['b', 'C'] | sort(case_sensitive=true)",
    "messages | sort(attribute='role,content') | map(attribute='content.1') | list",
    "data | dictsort, {'a': 2, 'b': 1} | dictsort(by='value'), data | dictsort(true) | first",
    "numbers | min, ['a', 'B', 'b'] | max, [] | max, numbers | sum, [[1]] | sum(start=[0])",
    "['a', 'A', 1, 1.0] | unique | list, numbers | reverse | list, word | reverse",
    "data | items | list, nothing | items | list, none | select | list",
    "numbers | map('string') | map('replace', 1, 0) | list, [{}] | map(attribute='a', default=1)"
    " | list",
    "[0, 1] | select | list, numbers | reject('equalto', 1) | list, numbers | select('>', 1) | sum",
    "messages | selectattr('role', 'in', ['user']) | list, messages | rejectattr('x') | first",
    "true if [] | select else false",
) + ["{% set g = numbers | select %}{{ g | first, g | list, g | list }}"]

TESTS = [
    "{% for v in [nothing, none, true, false, 0, 1.0, 'a', 'A' | safe, [], (), {}, range(1),"
    " data.keys(), [] | select, namespace(), range] %}{{ v is " + test + " }} {% endfor %}"
    for test in (
        *("defined", "not undefined", "none", "string", "mapping", "iterable", "sequence"),
        *("callable", "escaped", "boolean", "integer", "float", "number", "true", "false"),
        *("sameas false", "equalto(0)", "ne 'a'", "in [none, []]"),
    )
] + printed(
    "3 is odd, 3 is even, 6 is divisibleby 3, 1 is lt 2, 1 is ge(2), 'a1' is lower, 'a' is upper"
)

METHODS = printed(
    "' a '.strip(), ' a '.lstrip(), ' a '.rstrip(), 'éaèé'.strip('é'), 'èa'.lstrip('é')",
    "word.startswith('St'), word.endswith(('a', '🙂')), word.startswith(()), ''.endswith('')",
    "'aba'.removeprefix('a'), 'aba'.removesuffix('a'), 'aba'.removesuffix('b')",
    r"' a  b\nc '.split(), ' a  b c '.split(none, 1), 'a,,b'.split(','), 'a,b,c'.split(',', 1)",
    "''.split(), ''.split(','), 'aéébééc'.rsplit('éé', 1), ' a b c '.rsplit(maxsplit=1)",
    r"'a\r\n\nb\u2028c\n'.splitlines(), 'a\r\nb'.splitlines(true)",
    "word.index('日'), 'aba'.index('a', 1), 'éaéa'.rindex('é')",
    "'a=b=c'.partition('='), 'a=b=c'.rpartition('='), word.partition('=='), word.rpartition('==')",
    "word.find('日'), word.find('x'), 'aba'.find('a', 1), 'éaéa'.rfind('é'), 'aaa'.count('aa')",
    "'-'.join(['a', 'b']), 'aa'.replace('a', 'b', 1), '{} {{}} {a}'.format(1, a=none)",
    "word.upper(), word.lower(), 'aB'.capitalize(), \"it's 2a bC\".title(), '{1}'.format(1, 2)",
    "'12'.isdigit(), ''.isdigit(), 'é'.isalpha(), ' a'.isspace(), 'A1'.isupper(), '1'.islower()",
    "data.get('C'), data.get('x'), data.get('x', 1), numbers.index(2), numbers.count(1)",
    "range(3) | list, range(5, 0, -2) | list, range(4)[-1], dict(a=1), dict([(1, 2)], b=3)",
    "dict(schema, type=1), strftime_now('%d %b %Y'), strftime_now(''), strftime_now is defined",
)

# How Llama 2 and Mistral fold the system turn in and insist on alternating roles.
IDIOMS = [
    r"""
{%- if messages[0]['role'] == 'system' %}
  {%- set turns = messages[1:] %}{% set preamble = messages[0]['content'] %}
{%- else %}
  {%- set turns = messages %}{% set preamble = false %}
{%- endif %}
{%- for turn in turns %}
  {%- if (turn['role'] == 'user') != (loop.index0 % 2 == 0) %}
    {{- raise_exception('out of turn') }}
  {%- endif %}
  {%- if loop.index0 == 0 and preamble != false %}
    {%- set words = '<<SYS>>\n' + preamble + '\n<</SYS>>\n\n' + turn['content'] %}
  {%- else %}
    {%- set words = turn['content'] %}
  {%- endif %}
  {%- if turn['role'] == 'user' %}{{ bos_token + '[INST] ' + words.strip() + ' [/INST]' }}
  {%- else %}{{ ' ' + words.strip() + ' ' + eos_token }}{% endif %}
{%- endfor %}""",
    r"""
{%- if not tools is defined %}{% set tools = none %}{% endif %}
{%- set asked = messages | selectattr("role", "equalto", "user") | list %}
{%- for turn in messages if not (turn.tool_calls is defined and turn.tool_calls is not none) %}
  {%- if turn == asked[-1] %}
    {%- for key, value in data.items() if key != "a" %}
      {{- '"' + key + '": ' + value|tojson }}{{ ", " if not loop.last }}
    {%- endfor %}
  {%- endif %}
  {%- set call = turn|tojson %}{{ call[:-1] + ', "id": 1}' + turn.content|trim + eos_token }}
{%- endfor %}""",
]

RENDERED = WHITE_SPACE + LITERALS + OPERATORS + STATEMENTS + FILTERS + TESTS + METHODS + IDIOMS

REFUSED = [
    "{{ word.index('x') }}",
    "{{ word.partition('') }}",
    *printed("", "1 +", "(1", "[1 2]", "'a", r"'\x4'", "1 ? 2", "a.", "a[]", "range(a=1, 2)"),
    *printed("nothing.a", "nothing[0]", "nothing()", "nothing + 'a'", "nothing < 1", "-word"),
    *printed("'a' + 1", "'a' + none", "'a' + []", "[] + ()", "1 < 'a'", "1 / 0", "1 % 0"),
    *printed("1 in 'a'", "'a' in none", "[] in data", "data.b[2][1:]", "word[::0]", "{[]: 1}"),
    *printed("none | length", "none | list", "numbers | select | length", "[1, 'a'] | sort"),
    *printed("nothing | tojson", "data.keys() | tojson", "nothing | int", "word | items | list"),
    *printed("word | upper(1)", "word | trim(x=1)", "word | replace", "1 | what", "1 is what"),
    *printed("numbers.append(1)", "data.update({})", "data.pop('a')", "none.strip()"),
    *printed("word.split('')", "','.join(numbers)", "'%s %s' % 1", "'{'.format()"),
    *printed("word.__class__.__name__", "range(100001)", "raise_exception('no')"),
    "{# a",
    "{% raw %}a",
    "{% if 1 %}",
    "{% endif %}",
    "{% for a in [] %}{% endif %}",
    "{% break %}",
    "{% do 1 %}",
    "{% include 'a' %}",
    "{% for a in none %}{% endfor %}",
    "{% set a, b = numbers %}",
    "{% set data.a = 1 %}",
    "{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}",
    "{% macro m(a) %}{% endmacro %}{{ m(1, a=2) }}",
    "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}",
]
