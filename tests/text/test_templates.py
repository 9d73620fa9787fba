import pytest
from transformers import AutoTokenizer

from realizar_jax.errors import FileError, InputError
from realizar_jax.text import template_limits
from realizar_jax.text.from_folder import tokenizer_from_folder

QUESTION = [{"role": "user", "content": " Où est <b>Paris</b>?\n"}]
TURNS = [*QUESTION, {"role": "assistant", "content": "<think>\nHm.\n</think>\nHere."}, *QUESTION]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "find", "arguments": {"z": "é<b>", "a": 1}}}
PARAMETERS = {"type": "object", "properties": {"z": {"type": "string", "description": "Où & <quoi>"}}}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Looks", "parameters": PARAMETERS}}]
CHATS = [
    (QUESTION, {}),
    (QUESTION, {"enable_thinking": False, "date_string": "1 May 2025"}),
    (TURNS[:2], {"add_generation_prompt": False}),
    ([{"role": "system", "content": "Be brief."}, *TURNS], {}),
    (QUESTION, {"tools": TOOLS}),
    (QUESTION, {"documents": [{"title": "Paris", "text": "En France"}], "enable_thinking": True}),
    (
        [
            *QUESTION,
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "abcdefghi", "content": "France"},
        ],
        {"tools": TOOLS},
    ),
]


@pytest.fixture
def with_template(save_llama_style):
    return lambda source: tokenizer_from_folder(save_llama_style(chat_template=source))


def test_published_templates_render_as_in_transformers(shared_data, save_llama_style, subtests):
    folder = save_llama_style()
    paths = sorted((shared_data / "templates").glob("*.jinja"))
    assert paths
    for path in paths:
        # A fixed date, or the two renderings could fall on different days.
        clock = "{%- macro strftime_now(layout) -%}2025-05-01{%- endmacro -%}"
        (folder / "chat_template.jinja").write_bytes(clock.encode() + path.read_bytes())
        tokenizer, reference = tokenizer_from_folder(folder), AutoTokenizer.from_pretrained(folder)
        for messages, options in CHATS:
            options = {"add_generation_prompt": True, **options}
            with subtests.test(path.name, chat=messages):
                try:
                    expected = reference.apply_chat_template(messages, tokenize=False, **options)
                except Exception:
                    assert messages is not QUESTION
                    with pytest.raises(InputError):
                        tokenizer.render(messages, **options)
                else:
                    assert tokenizer.render(messages, **options) == expected


def test_smollm2_chat_ids_equal_transformers(smol, smol_reference):
    assert smol.encode_chat(TURNS) == smol_reference.apply_chat_template(TURNS, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(
    "source",
    [
        "{{ bos_token }}{{ messages[0].content }}",
        "{{ messages[0].content }}",
        '{{ {"z": "é<b>", "a": 1} | tojson }}{{ [1, "é"] | tojson(indent=2) }}',
        "{% for m in messages %}\n  {% generation %}\n{{ m.role }}\n  {% endgeneration %}\n{% break %}{% endfor %}\n",
        "{% macro m(x) %}{{ x ~ 2**3 }}{{ caller() }}{% endmacro %}{% call m('a' * 2) %}{{ 1 + 1 }}{% endcall %}",
        "{% filter upper %}{% for m in messages if m.role != 'user' %}{{ loop.length }}a{% endfor %}{% endfilter %}",
        "{{ tools is none }} {{ pad_token is defined }} {{ strftime_now('%Y') | length }}",
    ],
)
def test_conventions_equal_transformers(save_llama_style, source):
    folder = save_llama_style(chat_template=source)
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(TURNS)["input_ids"]
    ids = tokenizer_from_folder(folder).encode_chat(TURNS)
    assert ids == expected
    assert ids.count(1) == source.count("bos_token")


@pytest.mark.parametrize("source", ["{{ messages.append(1) }}", "{{ ''.__class__.__mro__ }}"])
def test_the_sandbox_refuses_changes_and_python_internals(with_template, source):
    with pytest.raises(InputError, match="unsafe"):
        with_template(source).render(QUESTION)


def test_a_named_template_sees_the_documents(save_llama_style):
    named = {"default": "a", "rag": "{{ documents | tojson }}"}
    folder = save_llama_style(chat_template=[{"name": name, "template": source} for name, source in named.items()])
    tokenizer, documents = tokenizer_from_folder(folder), [{"title": "é", "text": "<b>"}]
    assert tokenizer.render(QUESTION, template="rag", documents=documents) == AutoTokenizer.from_pretrained(
        folder
    ).apply_chat_template(QUESTION, chat_template="rag", documents=documents, tokenize=False)
    with pytest.raises(InputError, match="'other'"):
        tokenizer.render(QUESTION, template="other")


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) if false %}{% endfor %}{% endfor %}",
        "{% macro m(n) %}{% if n and m(n - 1) and m(n - 1) %}{% endif %}a{% endmacro %}{{ m(80) }}",
        "{% set n = namespace(s='a') %}{% for _ in range(80) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% set n = namespace(s='a') %}{% for _ in range(80) %}{% set n.s = [n.s, n.s] | join %}{% endfor %}",
        "{% macro m(s) %}{{ m(s + s) }}{% endmacro %}{{ m('a') }}",
        "{% set s = 'a' * 999 %}{% set all %}{% for _ in range(9999) %}{{ s }}{% endfor %}{% endset %}",
        "{{ 'a' * 10**12 }}",
        "{{ 9 ** (9 ** 99) }}",
        pytest.param("a" * 300_000, id="long source"),
    ],
)
def test_a_template_that_runs_away_is_stopped(with_template, monkeypatch, source):
    monkeypatch.setattr(template_limits, "MAX_STEPS", 10_000)
    monkeypatch.setattr(template_limits, "MAX_CHARACTERS", 1_000_000)
    with pytest.raises(InputError, match="limit of"):
        with_template(source).render(QUESTION)


def test_a_long_chat_is_within_the_limits(shared_data, with_template):
    chat = [{"role": role, "content": "word " * 400} for role in ("user", "assistant")] * 1000
    for path in (shared_data / "templates").glob("*.jinja"):
        assert with_template(path.read_text(encoding="utf-8")).render(chat).count("word") == 800_000


def test_a_template_that_objects_is_quoted_on_one_line(with_template):
    with pytest.raises(InputError, match="no system role"):
        with_template("{{ raise_exception('no system\nrole') }}").render(QUESTION)


def test_a_template_that_does_not_parse_still_leaves_plain_text_working(with_template):
    tokenizer = with_template("\n{% if %}")
    assert tokenizer.decode(tokenizer.encode("ab"), skip_special=True) == "ab"
    with pytest.raises(FileError, match="line 2"):
        tokenizer.render(QUESTION)


def test_a_model_without_a_template_says_so(llama_style):
    assert llama_style.chat_template is None
    with pytest.raises(InputError, match="no chat template"):
        llama_style.render(QUESTION)


@pytest.mark.parametrize("messages", [[], "hello", QUESTION[0], [{"role": "user", "text": "hi"}], None])
def test_what_is_not_a_chat_is_refused(smol, messages):
    with pytest.raises(InputError, match="list of one or more messages"):
        smol.render(messages)
