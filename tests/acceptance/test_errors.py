"""Bad and unusual input. After every test the server must still generate."""

import http.client
import json
import socket

import openai
import pytest
from harness import CHAT, COMPLETIONS, HELLO, conform, counts, refusal, request_head, text
from openai.types import ErrorObject

pytestmark = pytest.mark.errors


def assert_all_refused(server, path, cases):
    """Each case is a raw body, or fields to lay over a valid request."""
    wrong = []
    for case in cases:
        # The stop string ends at once any request that is wrongly accepted.
        body = case if isinstance(case, bytes) else server.body(path, stop=[" "]) | case
        response = server.post(path, body)
        if response.status_code == 400:
            refusal(response)
        else:
            wrong.append(f"{response.status_code} for {case!r:.90}")
    if wrong:
        pytest.fail(f"expected 400 from {path}, got:\n" + "\n".join(wrong))


def test_error_envelope(server):
    response = server.post(CHAT, server.body(CHAT, messages="hello"))
    error = conform(ErrorObject, refusal(response))
    assert response.headers["content-type"].startswith("application/json")
    assert set(error) >= {"message", "type", "param", "code"}
    assert (error["type"], error["param"]) == ("invalid_request_error", "messages")


def test_malformed_json(server):
    bodies = [b"", b"{", b"[]", b"null", b'{"prompt":"a"} x', b'{"prompt":"a","top_p":NaN}']
    assert_all_refused(server, COMPLETIONS, bodies)


def test_invalid_utf8_in_the_body(server):
    bad = [b"\xff", b"\xc0\xaf", b"\xe2\x82", b"\xed\xa0\x80"]
    assert_all_refused(server, COMPLETIONS, [b'{"max_tokens":1,"prompt":"a%s"}' % b for b in bad])


def test_wrong_types(server):
    cases = [{"prompt": 7}, {"prompt": {"a": 1}}, {"prompt": [1.5]}, {"prompt": []}]
    cases += [{"max_tokens": "2"}, {"temperature": "hot"}, {"stream": "yes"}, {"stop": 7}]
    assert_all_refused(server, COMPLETIONS, [*cases, {"logit_bias": "none"}, {"seed": []}])


def test_malformed_messages(server):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = ["hi", {"content": "hi"}, {"role": "user"}, {"role": "user", "content": 7}]
    messages += [{"role": "wizard", "content": "hi"}, {"role": "user", "content": [image]}]
    cases = [{"messages": [message]} for message in messages]
    assert_all_refused(server, CHAT, [b"{}", {"messages": []}, *cases])


def test_values_out_of_range(server):
    cases = [{"temperature": -1}, {"top_p": 1.5}, {"n": 0}, {"n": 10**9}, {"max_tokens": -5}]
    assert_all_refused(server, CHAT, [*cases, {"presence_penalty": 9}])


def test_token_ids_out_of_range(server):
    size = len(server.model.vocab)
    assert counts(server.complete([size - 1], **server.plain(1)))[0] == 1
    ids = [size, -1, 2**32 + 5]  # the last is a valid id once cut to 32 bits
    cases = [{"prompt": [5, bad]} for bad in ids] + [{"logit_bias": {str(size): 5}}]
    assert_all_refused(server, COMPLETIONS, cases)
    assert_all_refused(server, "/detokenize", [b'{"tokens":[%d]}' % bad for bad in ids])


def test_deeply_nested_json(server):
    nest = b"[" * 200_000 + b"]" * 200_000
    start = b'{"max_tokens":1,"messages":' + json.dumps(HELLO).encode()
    assert_all_refused(server, CHAT, [start + b',"tools":%s}' % nest])
    assert server.post(CHAT, start + b',"not_a_field":%s}' % nest).status_code in (200, 400)


def test_over_long_prompt_is_refused_before_any_stream_starts(server):
    long = "and " * (server.ctx + 50)
    messages, errors = [{"role": "user", "content": long}], []
    for stream in (False, True):
        for call, prompt in ((server.complete, long), (server.chat, messages)):
            with pytest.raises(openai.BadRequestError) as caught:
                call(prompt, max_tokens=1, stream=stream)
            errors.append(caught.value)
    assert {error.code for error in errors} == {"context_length_exceeded"}
    for error in errors:  # agents look for these words before they compact their history
        assert f"maximum context length is {server.window} tokens" in error.message


def test_huge_prompt_is_refused_without_being_counted(server):
    huge = "a" * 15_000_000
    messages = [{"role": "user", "content": huge}]
    for path, field, value in ((COMPLETIONS, "prompt", huge), (CHAT, "messages", messages)):
        error = refusal(server.post(path, server.body(path, **{field: value})))
        assert (error["code"], error["param"]) == ("context_length_exceeded", field)
        assert f"resulted in more than {server.window} tokens" in error["message"]


def test_continuing_the_final_message_is_refused_rather_than_dropped(server):
    error = refusal(server.post(CHAT, server.body(CHAT, continue_final_message=True)))
    assert (error["code"], error["param"]) == ("unsupported_parameter", "continue_final_message")
    assert server.post(CHAT, server.body(CHAT, continue_final_message=False)).status_code == 200


@pytest.mark.parametrize(
    ("field", "off", "on"),
    [
        ("dynatemp_range", 0, 0.5),
        ("mirostat", 0, 2),
    ],
)
def test_other_servers_settings_are_refused_unless_off(server, field, off, on):
    for path in (COMPLETIONS, CHAT):
        assert refusal(server.post(path, server.body(path, **{field: on})))["param"] == field
        assert server.post(path, server.body(path, **{field: off})).status_code == 200


def test_suffix_is_used_or_refused_but_never_dropped(server):
    response = server.post(COMPLETIONS, server.body(COMPLETIONS, suffix="and " * 20))
    if response.status_code == 200:
        assert counts(response.json())[0] >= counts(server.complete(max_tokens=1))[0] + 20
    else:
        refusal(response)


def test_byte_order_mark_and_unknown_fields_are_ignored(server):
    extras = {"user": "u", "store": False, "metadata": {"a": "b"}, "not_a_field": [{"x": 1}]}
    for path in (COMPLETIONS, CHAT):
        body = b"\xef\xbb\xbf" + json.dumps(server.body(path, **extras)).encode()
        assert counts(server.post(path, body).raise_for_status().json())[1] == 2


def test_null_means_default(server):
    common = "stop seed n top_p stream stream_options logprobs presence_penalty frequency_penalty"
    chat = "tools tool_choice response_format top_logprobs max_completion_tokens"
    for path, own in ((COMPLETIONS, "echo suffix best_of"), (CHAT, chat)):
        response = server.post(path, server.body(path, **dict.fromkeys(f"{common} {own}".split())))
        assert response.status_code == 200, response.text
        assert len(text(response.json()).split()) == 2


def test_unknown_path_is_404(server):
    refusal(server.http.get("/v1/nothing"), 404)
    refusal(server.post("/v1/nothing", {}), 404)


def test_wrong_method_is_405(server):
    refusal(server.http.get(CHAT), 405)
    refusal(server.http.put(COMPLETIONS, json={}), 405)


def test_oversized_body_is_413_without_waiting_for_it(server):
    with server.connect() as connection:
        connection.sendall(request_head(COMPLETIONS, f"Content-Length: {8 << 30}") + b'{"prompt":"')
        connection.shutdown(socket.SHUT_WR)
        response = http.client.HTTPResponse(connection)
        response.begin()
        assert response.status == 413 and json.loads(response.read())["error"]["message"]


def test_broken_http_is_refused_or_dropped(server):
    for data in (
        b"\x16\x03\x01\x02\x00\x01\r\n\r\n",  # https:// typed for http://
        request_head(COMPLETIONS, "Content-Length: -1"),
        request_head(COMPLETIONS, "Content-Length: 500") + b'{"prompt":',
        request_head(COMPLETIONS, "Transfer-Encoding: chunked") + b"zz\r\n",
    ):
        with server.connect() as connection:
            connection.sendall(data)
            try:
                connection.shutdown(socket.SHUT_WR)
                answer = connection.recv(64)
            except TimeoutError:
                raise
            except OSError:
                answer = b""
        assert answer == b"" or answer.startswith(b"HTTP/1.1 4"), (data, answer)


def test_api_key(launch):
    server = launch(ctx=1024, slots=1, api_key="sesame-42")
    assert server.http.get("/health").status_code == 200
    for path in (COMPLETIONS, CHAT, "/tokenize", "/detokenize"):
        refusal(server.post(path, {}), 401)
        for wrong in ("Bearer sesame-4", "Bearer sesame-421", "Bearer"):
            refusal(server.post(path, {}, Authorization=wrong), 401)
    assert counts(server.complete(max_tokens=1))[1] == 1
    refusal(server.http.get("/v1/models"), 401)
