import json

from realizar_jax.cli.output import note, write, write_fields, write_json

HOSTILE = "[red]é\x1b[2J\x9b\r\x07\x7f\n\tend"


def test_text_keeps_its_layout_and_loses_its_power(capsys):
    write(HOSTILE)
    assert capsys.readouterr().out == r"[red]é\x1b[2J\x9b\r\x07\x7f" + "\n\tend"


def test_notes_and_fields_stay_on_one_line(capsys):
    note(HOSTILE)
    write_fields({"name": HOSTILE})
    line = r"[red]é\x1b[2J\x9b\r\x07\x7f\n\tend" + "\n"
    assert capsys.readouterr() == (f"name  {line}", line)


def test_json_is_exact_and_printable(capsys):
    write_json({"text": HOSTILE})
    out = capsys.readouterr().out
    assert json.loads(out) == {"text": HOSTILE}
    assert out.replace("\n", "").isprintable()
