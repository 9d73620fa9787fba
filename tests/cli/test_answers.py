import io
import json
import re

import pytest
import torch
from transformers import PreTrainedTokenizerFast

from realizar_jax.cli import answers

SHORT = ("--max-new-tokens", 6, "--precision", "exact")


def said(role, content):
    return {"role": role, "content": content}


@pytest.fixture(scope="module")
def expected(tiny):
    """transformers' six greedy tokens after a text or a chat."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tiny.folder)

    def answer(prompt):
        if not isinstance(prompt, str):
            prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        ids = torch.tensor([tokenizer.encode(prompt)])
        return tokenizer.decode(tiny.reference.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :])

    return answer


def test_smollm2_knows_the_capital_of_france(command, smollm2):
    result = command("run", smollm2, "What is the capital of France?")
    assert result.code == 0
    assert result.out.startswith("The capital of France is Paris.")
    assert "cut" not in result.err


@pytest.mark.parametrize(
    ("flags", "prompt"),
    [
        ((), [said("user", "Hi")]),
        (("--system", "Be brief."), [said("system", "Be brief."), said("user", "Hi")]),
        (("--raw",), "Hi"),
    ],
)
def test_run_prints_only_the_answer_and_reports_the_rest(command, tiny, expected, flags, prompt):
    result = command("run", tiny.folder, "Hi", *SHORT, "--device", "cpu", *flags)
    assert (result.code, result.out) == (0, expected(prompt) + "\n")
    assert re.search(r"device: cpu:0 \| precision: exact \| kernels: .*F32", result.err)
    assert re.search(r"prefill: \d+ tokens, [\d.]+ tokens/s \| decode: 6 tokens, [\d.]+ tokens/s", result.err)
    assert "--max-new-tokens" in result.err


def test_a_model_without_a_template_continues_the_text_and_cannot_chat(command, base_model, expected):
    assert command("run", base_model, "Hi", *SHORT).out == expected("Hi") + "\n"
    for args in (("chat", base_model), ("run", base_model, "Hi", "--system", "Be brief.")):
        result = command(*args)
        assert result.code == 1
        assert "chat template" in result.err


def test_json_holds_the_answer_up_to_the_stop_string(command, tiny, expected):
    whole = expected("Hi")
    result = command("run", tiny.folder, "Hi", "--raw", *SHORT, "--stop", "never", "--stop", whole[5:12], "--json")
    report = json.loads(result.out)
    assert (report["text"], report["finish"], report["seed"]) == (whole[:5], "stop_string", None)
    assert report["stats"]["prefill_rate"] == pytest.approx(1 / report["stats"]["prefill_seconds"])


def test_the_reported_seed_repeats_a_draw_and_the_filters_apply(command, tiny, expected):
    def run(*flags):
        return command("run", tiny.folder, "Hi", "--raw", *SHORT, *flags)

    greedy, drawn = expected("Hi") + "\n", run("--top-p", 0.9)
    assert drawn.out != greedy
    assert run("--top-p", 0.9, "--seed", re.search(r"seed: (\d+)", drawn.err)[1]).out == drawn.out
    assert run("--temperature", 2, "--top-k", 1).out == run("--top-p", 1e-6).out == greedy


def test_chat_on_a_pipe_remembers_earlier_turns(command, tiny, expected):
    messages = [said("system", "Be brief."), said("user", "Hi")]
    first = expected(messages)
    second = expected([*messages, said("assistant", first), said("user", "Où?")])
    result = command("chat", tiny.folder, *SHORT, "--system", "Be brief.", stdin="\ufeffHi\r\n\r\nOù?".encode())
    assert (result.code, result.out) == (0, f"{first}\n{second}\n")


def test_chat_refuses_input_that_is_not_text(command, tiny):
    result = command("chat", tiny.folder, stdin=b"\xff\xfe\n")
    assert result.code == 1
    assert "not valid Unicode" in result.err


@pytest.mark.parametrize("terminal", [True, False])
def test_ctrl_c_drops_the_turn_at_a_terminal_and_ends_a_pipe(command, tiny, expected, monkeypatch, terminal):
    write = answers.write

    def interrupt_once(text):
        monkeypatch.setattr(answers, "write", write)
        raise KeyboardInterrupt

    class Keyboard(io.StringIO):
        def isatty(self):
            return terminal

    monkeypatch.setattr(answers, "write", interrupt_once)
    result = command("chat", tiny.folder, *SHORT, stdin=Keyboard("Forget this\nHi\n"))
    assert (result.code, result.out) == ((0, f"\n{expected([said('user', 'Hi')])}\n") if terminal else (130, "\n"))


def test_a_prompt_from_standard_input(command, tiny, expected):
    result = command("run", tiny.folder, "-", "--json", *SHORT, stdin="\ufeffTwo\r\nlines\r\n".encode())
    assert json.loads(result.out)["text"] == expected([said("user", "Two\nlines")])


def test_chat_reads_only_what_is_new(command, tiny):
    result = command("chat", tiny.folder, *SHORT, stdin=b"Hi\nHi\n")
    first, second = map(int, re.findall(r"prefill: (\d+) tokens", result.err))
    assert second < 20 < first


def test_drafts_change_no_answer(command, tiny, expected):
    for draft in ("lookup", tiny.folder):
        result = command("run", tiny.folder, "Hi", "--raw", *SHORT, "--draft", draft)
        assert result.out == expected("Hi") + "\n"
    assert re.search(r"guesses: (\d+) right of \1\b", result.err)


def test_a_schema_from_a_file_and_a_penalty_without_a_draw(command, tiny, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"enum": ["é", 7]}\r\n', encoding="utf-8-sig")
    flags = ("--json-schema", schema, "--repetition-penalty", 1.2, "--cache-dtype", "int8")
    assert json.loads(command("run", tiny.folder, "Hi", *flags).out) in ("é", 7)
    assert "cannot be read" in command("run", tiny.folder, "Hi", "--grammar", tmp_path / "absent").err
