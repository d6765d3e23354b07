"""Templates and variables drawn from a grammar."""

import random

# In each form, E stands for any expression, S for a string, N for a number, L for a list, D for a
# dict and B for a block.
FORMS = {
    "S": """S + S; (E ~ E); S[N:N]; S[::-1]; S.strip(); S.lstrip(S); S.replace(S, S); S.title();
        (S | trim); (S | upper); (S | capitalize); (S | indent(2)); (E | string); (E | tojson);
        (E | tojson(indent=1)); (L | join(S)); S.split(S)[-1]; ('%s.' % (E,)); '{}.'.format(E)""",
    "N": """(N + N); (N - N * N); (N // N); (N % N); (N / N); (-N); (N | abs); (N | int);
        (S | length); (L | length); S.find(S); S.count(S); (S | int); (N | round(1))""",
    "L": """[E, E]; (L + L); L[N:]; S.split(); S.rsplit(S, 1); S.splitlines(); (S | list);
        (S.partition(S) | list); (L | reverse | list); (L | select | list); (D | list);
        (L | reject('string') | list); (L | map('string') | sort); (D | dictsort);
        (D.items() | list); (L | selectattr('role', 'defined') | list)""",
    "D": "{S: E, S: E}; dict(D, a=E)",
    "E": """S; S; N; L; D; (E if E else E); (E and E); (E or E); (not E); (E == E); (N < N);
        (S in S); (E in L); (E is string); (E is iterable); (E is none); (E is defined); L[N];
        D[S]; D.get(S, E); (L | first); (E | default(E, true))""",
    "B": """B B; {{ E }}; {{- S -}}; {% if E %}B{% elif E %}B{%- else %}B{% endif -%};
        {% for x in L %}{{ loop.index }}B{% else %}B{% endfor %}; {% set x = E %}B;
        {% for x in L if E %}B{% if E %}{% break %}{% endif %}{% endfor %};
        {% set x %}B{% endset %}B; {% set ns.a = E %}B; {% with x = E %}B{% endwith %}""",
}
LEAVES = {
    "S": ["s", "s", "''", "'a'", "' '", "'é\\n'"],
    "N": ["n", "0", "1", "2", "-1"],
    "L": ["l", "l", "[]"],
    "D": ["d", "d", "{}"],
    "E": ["v", "x", "ns.a", "s", "none", "true", "1.5"],
    "B": ["{{ x }}", "{{ ns.a }}", "\n  ", " a\n", "{# c #}\n"],
}


def _expand(kind, rng, depth):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(LEAVES[kind])
    form = rng.choice(FORMS[kind].split(";")).strip()
    return "".join(_expand(c, rng, depth - 1) if c in FORMS else c for c in form)


def _text(rng):
    return "".join(rng.choices("aaB1 \n\t'\"\\<ßé日🙂\u00a0\x1c", k=rng.randrange(7)))


def _list(rng, depth=2):
    return [_value(rng, depth - 1) for _ in range(rng.randrange(4))]


def _dict(rng, depth=2):
    return {rng.choice(["a", "role", _text(rng)]): item for item in _list(rng, depth)}


def _value(rng, depth=2):
    if depth > 0 and rng.random() < 0.4:
        return rng.choice([_list, _dict])(rng, depth)
    real = rng.uniform(-1, 1) * 10.0 ** rng.randint(-7, 20)
    return rng.choice([None, True, False, rng.randint(-3, 3), real, _text(rng), _text(rng)])


def template(seed):
    rng = random.Random(seed)
    block, expression = _expand("B", rng, 3), _expand("E", rng, 4)
    return "{% set ns = namespace(a=0) %}" + block + "{{ " + expression + " }}"


def variables(seed):
    rng = random.Random(seed)
    number = rng.randint(-4, 4)
    return {"s": _text(rng), "n": number, "l": _list(rng), "d": _dict(rng), "v": _value(rng)}
