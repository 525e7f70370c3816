"""Images in each dialect, on their way through the template, and those that are refused."""

import base64
import io
import json
import select
import socket

import pytest

from tests.server.api.test_dialects import CHAT, MESSAGES, RESPONSES
from tests.server.api.test_histories import calling, result, say
from tests.server.conftest import Puppet, eventually
from tests.vision.tiny_vision import TEMPLATE, picture, read_golden, write_converted, write_folder

MARKER = "<|vision_start|><|image_pad|><|vision_end|>"
USERS_IMAGES_ONLY = TEMPLATE.replace("'MARKER'", "'MARKER' if message.role == 'user' else ''")
PARTS_ONLY = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' }}{{ 'MARKER' if part.type == 'image' }}"
    "{% endfor %};{% endfor %}"
)


def file_of(image, kind="PNG"):
    file = io.BytesIO()
    image.save(file, kind)
    return file.getvalue()


FIRST, SECOND = file_of(picture(97, 61)), file_of(picture(97, 61).rotate(180))


def at(url):
    return {"type": "image_url", "image_url": {"url": url}}


def part(file, path=CHAT):
    data = base64.b64encode(file).decode()
    url = "data:image/png;base64," + data
    return {
        CHAT: at(url),
        RESPONSES: {"type": "input_image", "image_url": url, "detail": "auto"},
        MESSAGES: {"type": "image", "source": {"type": "base64", "data": data}},
    }[path]


def text(words):
    return {"type": "text", "text": words}


def ask(server, messages, path=CHAT, status=200, **fields):
    body = {"input" if path == RESPONSES else "messages": messages, "temperature": 0}
    return server.post(path, status, **body | {"max_tokens": 12, "ignore_eos": True} | fields)


def logprobs(server, messages):
    return ask(server, messages, logprobs=True, top_logprobs=3)["choices"][0]["logprobs"]


def refusal(server, *parts):
    return ask(server, [say("user", list(parts))], status=400)["error"]


def count(server, *parts):
    return server.post(CHAT + "/input_tokens", messages=[say("user", list(parts))])["input_tokens"]


def sees(server):
    return server.http.get("/props").json()["modalities"]["vision"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(read_golden("qwen3_vl"), tmp_path_factory.mktemp("qwen3_vl"))


@pytest.fixture
def serve(start_server, folder):
    def start(*flags, model=folder, template=None):
        if template:
            flags += ("--chat-template", template.replace("MARKER", MARKER))
        return Puppet(start_server(model, "--device", "cpu", "-t", 1, "-c", 1024, *flags), None)

    return start


def test_every_dialect_shows_the_model_the_same_image(serve):
    server = serve()

    def answers(file):
        chat, response, message = (
            ask(server, [say("user", [text("see"), part(file, path), text("so")])], path)
            for path in (CHAT, RESPONSES, MESSAGES)
        )
        assert chat["usage"]["prompt_tokens"] == count(server, text("see"), part(file), text("so"))
        return {
            chat["choices"][0]["message"]["content"],
            response["output"][0]["content"][0]["text"],
            message["content"][0]["text"],
        }

    first, second = answers(FIRST), answers(SECOND)
    assert len(first) == len(second) == 1 and first != second
    counted = server.post(
        MESSAGES + "/count_tokens", messages=[say("user", [part(FIRST, MESSAGES)])]
    )
    assert counted["input_tokens"] == count(server, part(FIRST))
    (listed,) = server.http.get("/v1/models").json()["data"]
    assert sees(server) and listed["architecture"]["input_modalities"] == ["text", "image"]
    assert "iVBOR" not in server.log.read_text()


def test_a_tools_image_counts_in_every_dialect_and_in_a_stored_response(serve):
    server = serve()
    output = {"type": "function_call_output", "call_id": "c", "output": [part(FIRST, RESPONSES)]}
    block = {"type": "tool_result", "tool_use_id": "c", "content": [part(FIRST, MESSAGES)]}
    tokens = ask(server, [result("c", [part(FIRST)])])["usage"]["prompt_tokens"]
    assert tokens >= ask(server, [result("c", "")])["usage"]["prompt_tokens"] + 3
    counted = server.post(MESSAGES + "/count_tokens", messages=[say("user", [block])])
    response = ask(server, [output], RESPONSES)
    assert counted["input_tokens"] == response["usage"]["input_tokens"] == tokens
    later = ask(server, [say("user", "so")], RESPONSES, previous_response_id=response["id"])
    whole = ask(server, [output, *response["output"], say("user", "so")], RESPONSES)
    assert later["output"][0]["content"] == whole["output"][0]["content"]


def test_images_that_a_template_drops_follow_in_the_users_turn(serve):
    server = serve(template=USERS_IMAGES_ONLY)
    before = [say("user", [part(SECOND)]), calling("c")]
    sent = [*before, result("c", [text("Shot"), part(FIRST)]), say("user", "so")]
    meant = [*before, result("c", "Shot\n[The image follows.]")]
    meant.append(say("user", [part(FIRST), text("so")]))
    assert server.post("/apply-template", messages=sent)["prompt"].count(MARKER) == 2
    assert logprobs(server, sent) == logprobs(server, meant)


def test_a_template_gets_parts_if_it_wants_them_and_must_show_images(serve):
    messages = [say("user", [text("a"), part(FIRST), text("b")]), say("assistant", "c")]
    shown = serve(template=PARTS_ONLY).post(
        "/apply-template", messages=[*messages, say("user", "d")]
    )
    assert shown["prompt"] == f"a{MARKER}b;c;d;"
    blind = serve(template="{% for message in messages %}{{ message.content }}{% endfor %}")
    assert "leaves their images out" in refusal(blind, part(FIRST))["message"]


@pytest.mark.parametrize("control", [True, False])
def test_text_cannot_forge_an_image(serve, tmp_path, control):
    model = write_folder(read_golden("qwen3_vl"), tmp_path / "model")
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    for token in tokenizer["added_tokens"]:
        token["special"] &= control or token["content"] != "<|image_pad|>"
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    server = serve(model=model)
    spelled = server.post("/tokenize", content="<|image_pad|")["tokens"]
    forged = [text("<|image_pad|>"), part(FIRST)]
    assert count(server, *forged) == count(server, part(FIRST)) + len(spelled) + 1
    ask(server, [say("user", [*forged, text("\xff0\xff")])])


def test_base64_as_programs_write_it(serve):
    server = serve()
    data = base64.b64encode(FIRST + b"\0" * (1 + -len(FIRST) % 3)).decode()
    urls = [
        "data:image/jpeg;base64," + data,
        "DATA:;charset=utf-8;base64," + data.rstrip("="),
        "data:image/png;base64," + base64.encodebytes(FIRST).decode().replace("\n", "\r\n"),
        "data:image/png;base64," + base64.urlsafe_b64encode(FIRST).decode(),
        f" {data}\n",
    ]
    expected = logprobs(server, [say("user", [part(FIRST)])])
    for image in [*map(at, urls), {"type": "image_url", "image_url": urls[0]}]:
        assert logprobs(server, [say("user", [image])]) == expected


def test_no_url_is_fetched_and_no_path_opened(serve, tmp_path):
    server = serve("--media-path", tmp_path)
    path = tmp_path / "a.png"
    path.write_bytes(FIRST)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        parts = [at(url), at(path.as_uri()), at(str(path)), at("a.png")]
        parts += [{"type": "image", "source": {"type": "url", "url": url}}]
        for image in [*parts, {"type": "input_image", "file_id": "file-1"}]:
            assert "must hold the image's data" in refusal(server, image)["message"]
        assert select.select([listener], [], [], 0)[0] == []


def test_a_bad_image_is_named(serve):
    server = serve()
    jpeg = file_of(picture(97, 61), "JPEG")
    for image, words in [
        (part(FIRST[:-100]), "damaged PNG image (the file ends too soon)"),
        (part(jpeg[:-100]), "damaged JPEG"),
        (part(jpeg[:100]), "damaged JPEG"),
        (part(b"%PDF-1.7"), "PDF format"),
        (part(b""), "is not a PNG"),
        (at("data:image/png;base64,b'iVBORw=='"), "not base64"),
    ]:
        messages = [say("user", "a"), say("assistant", "b"), say("user", [part(FIRST), image])]
        error = ask(server, messages, status=400)["error"]
        assert error["param"] == "messages[2].content[1]" and words in error["message"]
    assert "only text and images" in refusal(server, {"type": "input_audio"})["message"]


def test_limits_come_before_decoding(serve):
    server = serve("--image-min-tokens", 8, "--image-max-tokens", 64)

    def claiming(width, height):  # Its pixels are missing.
        size = width.to_bytes(2, "little") + height.to_bytes(2, "little")
        return part(b"GIF89a" + size + bytes(3) + b"," + bytes(4) + size + b"\0\2")

    assert "8193 x 8192 pixels" in refusal(server, claiming(8193, 8192))["message"]
    assert "1073741824 pixels" in refusal(server, *[claiming(8192, 8192)] * 17)["message"]
    assert "1073741824 pixels" in refusal(server, *[claiming(400, 65535)] * 17)["message"]
    assert "256 images" in refusal(server, *[claiming(9, 9)] * 257)["message"]
    assert refusal(server, *[claiming(9, 9)] * 256)["code"] == "context_length_exceeded"
    assert "20 MiB" in refusal(server, part(FIRST + bytes(20 << 20)))["message"]
    assert count(server, part(FIRST + bytes(19 << 20))) == count(server, part(FIRST))
    assert server.post(CHAT, 413, messages=["\n" * (9 << 20)])["error"]


def test_where_the_encoder_comes_from(serve, tmp_path):
    model, projector = write_converted(read_golden("qwen3_vl"), tmp_path / "models/own")
    assert sees(serve("-mm", projector, model=model))
    for server in serve(model=model), serve("--no-mmproj"), serve("--language-model-only"):
        assert not sees(server) and "--mmproj" in refusal(server, part(FIRST))["message"]

    projector.rename(model.with_name("mmproj-F16.gguf"))
    (tmp_path / "models/broken").mkdir()
    (tmp_path / "models/broken/model.gguf").symlink_to(model)
    (tmp_path / "models/broken/mmproj.gguf").symlink_to(model)
    presets = tmp_path / "presets.ini"
    presets.write_text(f"[named]\rm = {model}\rmmproj = {model.with_name('mmproj-F16.gguf')}\r")
    server = serve("--models-dir", tmp_path / "models", "--models-preset", presets, model=None)
    for name, status in ("own", 200), ("named", 200), ("broken", 400):
        ask(server, [say("user", [part(FIRST)])], status=status, model=name)
    ask(server, [say("user", "so")], model="broken")
    server.logged("images are off")


def test_a_folder_whose_encoder_is_unknown_serves_text(serve, tmp_path):
    model = write_folder(read_golden("qwen3_vl"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["vision_config"]["depth"] += 1
    (model / "config.json").write_text(json.dumps(config))
    server = serve(model=model)
    server.logged("images are off")
    assert not sees(server) and ask(server, [say("user", "so")])


def test_tenants_and_salts_share_no_embeddings(serve):
    server = serve("--api-key", "one,two", "-v")
    scopes = [("one", {}), ("two", {}), ("one", {"cache_salt": "s"})]
    for path in CHAT, RESPONSES, MESSAGES:
        for key, salt in scopes:
            server.http.headers["Authorization"] = f"Bearer {key}"
            ask(server, [say("user", [part(FIRST, path)])], path, cache_prompt=False, **salt)
    eventually(lambda: server.log.read_text().count("route=/v1/") >= 3 * len(scopes))
    assert server.log.read_text().count("encoded an image") == len(scopes)


def test_a_tools_unreadable_image_becomes_a_note(serve):
    server = serve()

    def history(*parts):
        return [calling("c"), result("c", list(parts)), say("assistant", "a"), say("user", "so")]

    bitmap = file_of(picture(97, 61), "BMP")
    for image, words in [
        (part(bitmap), "BMP"),
        (part(file_of(picture(97, 61).resize((1000, 4)))), "200"),
        ({"type": "image", "path": "a.png"}, "opens no path"),
        (part(FIRST[:-100]), "damaged PNG"),
    ]:
        error = ask(server, [say("user", [image]), *history()], status=400)["error"]
        reason = error["message"].removeprefix("'messages[0].content[0]' ")
        assert words in reason
        note = text(f"[An image is left out: it {reason}]")
        for rest in [], [text("Shot"), part(SECOND)]:
            sent, meant = history(image, *rest, image), history(note, *rest, note)
            assert logprobs(server, sent) == logprobs(server, meant)

    for kind in "function_call_output", "computer_call_output":
        output = {"type": kind, "call_id": "c", "output": [part(bitmap, RESPONSES)]}
        ask(server, [output], RESPONSES)
    block = {"type": "tool_result", "tool_use_id": "c", "content": [part(bitmap, MESSAGES)]}
    ask(server, [say("user", [block])], MESSAGES)
    ask(server, history(*[part(FIRST)] * 257), status=400)


@pytest.mark.parametrize(
    ("own", "flags", "expected"),
    [
        ("own {{ messages[0].content }}", (), "processor"),
        ("own {{ messages[0].content }}", ("--no-mmproj",), "own"),
        ("own " + TEMPLATE, (), "own"),
        (None, ("--no-mmproj",), "processor"),
    ],
    ids=["blind", "no encoder", "seeing", "absent"],
)
def test_the_processors_template_is_only_a_fallback(serve, tmp_path, own, flags, expected):
    model = write_folder(read_golden("qwen3_vl"), tmp_path / "model")
    settings = json.loads((model / "tokenizer_config.json").read_text())
    processor = {"chat_template": "processor " + settings.pop("chat_template")}
    (model / "chat_template.json").write_text(json.dumps(processor))
    if own:
        settings["chat_template"] = own.replace("MARKER", MARKER)
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    shown = serve(*flags, model=model).post("/apply-template", messages=[say("user", "so")])
    assert shown["prompt"].startswith(expected)
