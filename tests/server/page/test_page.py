"""The page at /, and /status, which its live view reads."""

import json

import pytest
from PIL import Image

from tests.server.conftest import asking, eventually
from tests.server.page.browser import INSTALLED, chromium
from tests.vision.tiny_vision import picture, read_golden, write_folder

FILES = {"/": "text/html", "/page.css": "text/css", "/page.js": "text/javascript"}
FILES |= {"/libraries.js": "text/javascript"}


@pytest.fixture(scope="module")
def browser():
    if not INSTALLED:
        pytest.skip("needs Chromium: apt-get install chromium chromium-driver")
    with chromium() as browser:
        yield browser


def steer(browser, **fields):
    """Adds `fields` to the page's chat requests, and keeps their bodies in `sent`."""
    browser.run(f"""
        const fetchAsUsual = fetch;
        window.sent = [];
        window.fetch = (path, options) => {{
          if (!options.body) return fetchAsUsual(path, options);
          sent.push({{...JSON.parse(options.body), ...{json.dumps(fields)}}});
          return fetchAsUsual(path, {{...options, body: JSON.stringify(sent.at(-1))}});
        }};""")


def test_the_files_need_no_key_but_the_status_does(start_puppet):
    http = start_puppet("--api-key", "k").http
    for path, kind in FILES.items():
        headers = http.get(path).raise_for_status().headers
        assert headers["content-type"] == f"{kind}; charset=utf-8"
        policy = headers["content-security-policy"]
        assert policy.startswith("default-src 'none'") and "unsafe" not in policy
    assert http.get("/status").status_code == 401


def test_no_webui_turns_it_off(start_puppet):
    http = start_puppet("--no-webui").http
    assert {http.get(path).status_code for path in [*FILES, "/status"]} == {404}


def test_the_status_holds_only_counts(start_puppet):
    puppet = start_puppet("-np", 2)
    body = asking("/v1/completions", [1, 2, 3], n=128, max_tokens=1000, stream=True)
    with puppet.http.stream("POST", "/v1/completions", json=body):
        status = eventually(lambda: all((s := puppet.http.get("/status").json())["slots"]) and s)
    slots = status.pop("slots")
    assert [slot["prompt_tokens"] for slot in slots] == [3, 3]
    assert status.pop("model") == "puppet.gguf"
    assert all(isinstance(value, int) for part in [status, *slots] for value in part.values())


def test_a_chat_behind_a_key_shows_markup_as_text(browser, start_puppet):
    puppet = start_puppet("--api-key", "k", "-np", 3)
    browser.open(puppet.url)
    steer(browser, **puppet.says("markup"))
    eventually(lambda: browser.texts("#state") == ["needs a key"])
    browser.type("#prompt", "<i>Hello</i>\n")
    eventually(lambda: "API key is required" in "".join(browser.texts(".error")))
    assert browser.texts("#slots li") == []

    browser.click("#clear")
    browser.type("#key", "k")
    eventually(lambda: browser.texts("#state") == ["live"])
    browser.complaints()  # Those of the 401s.
    browser.click("#send")  # The message was given back.
    eventually(lambda: "prompt of" in "".join(browser.texts("footer")))
    assert browser.texts(".reasoning") == ["", "<b>Bold</b>?"]
    assert browser.texts(".content") == [
        "<i>Hello</i>",
        "<img src=x onerror=alert(1)> & so",
    ]
    assert browser.texts("#turns :is(img, b, i)") == []
    assert browser.texts(".content strong") == ["so"]
    assert browser.run("return document.querySelector('.assistant details').open") is False
    assert len(browser.texts("#slots li")) == 3
    assert len(browser.texts("#pool i")) == 64

    eventually(lambda: browser.run("return document.getElementById('stop').hidden"))
    browser.type("#prompt", "Again\n")
    roles = [message["role"] for message in browser.run("return sent.at(-1).messages")]
    assert roles == ["user", "assistant", "user"]
    assert browser.complaints() == []


@pytest.mark.parametrize(
    ("flags", "ending"),
    [(["-n", 5], "cut off at the limit on a reply's tokens"), (["-c", 128], "the context is full")],
)
def test_the_servers_defaults_hold_and_the_footer_says_what_ended_a_reply(
    browser, start_puppet, flags, ending
):
    browser.open(start_puppet(*flags).url)
    steer(browser, ignore_eos=True)
    eventually(lambda: browser.texts("#state") == ["live"])
    browser.type("#prompt", "Go on\n")
    eventually(lambda: "prompt of" in "".join(browser.texts("footer")))
    assert browser.texts(".assistant footer")[0].endswith(ending)
    assert browser.run("return sent[0]").keys() == {"messages", "stream", "ignore_eos"}


def test_the_footer_says_how_many_drafts_were_accepted(browser, start_puppet, puppet_model):
    puppet = start_puppet(
        "-md", puppet_model.path, "--spec-draft-n-min", 3, "--spec-draft-n-max", 3
    )
    browser.open(puppet.url)
    steer(browser, ignore_eos=True, max_tokens=20)
    eventually(lambda: browser.texts("#state") == ["live"])
    browser.type("#prompt", "Go on\n")
    eventually(lambda: "prompt of" in "".join(browser.texts("footer")))
    line = puppet.logged("/v1/chat/completions")
    share = int(100 * int(line["accepted"]) / int(line["drafted"]) + 0.5)
    assert f"{share}% of {line['drafted']} drafts accepted" in browser.texts(".assistant footer")[0]


def test_another_page_cannot_generate(browser, start_puppet):
    puppet, neighbour = start_puppet(), start_puppet()
    browser.open(neighbour.url + "/health")
    options = {"method": "POST", "mode": "no-cors", "body": json.dumps({"prompt": "a"})}
    browser.run(f"fetch('{puppet.url}/v1/completions', {json.dumps(options)})")
    assert puppet.logged("/v1/completions")["code"] == "origin_not_allowed"


def test_stop_cancels_a_reply_that_the_live_view_shows(browser, start_puppet):
    puppet = start_puppet("-np", 1)
    browser.open(puppet.url)
    steer(browser, ignore_eos=True, n=128)
    browser.type("#prompt", "Go on\n")
    eventually(lambda: browser.texts("#slots .decoding") and browser.texts("#pool .used"))
    eventually(lambda: browser.texts("#generated-rate") != ["0"])
    browser.click("#stop")
    assert puppet.logged("/v1/chat/completions")["finish"] == "cancelled"
    eventually(lambda: browser.texts("#slots span") == ["idle"])
    eventually(lambda: browser.texts(".assistant footer")[0].endswith("stopped"))


MARKDOWN = """# Title

| a | b |
| - | -: |
| `x<y` | [ok](https://example.com) [no](javascript:alert(1)) ![seen](https://example.com/a.png) |

1. one
   - two

<script>alert(1)</script>

```python
def long_line():  # <b>&amp;
    return "%s"
```""" % ("wide " * 60)


def chat(browser, text):
    replies = len(browser.texts(".assistant"))
    browser.type("#prompt", text + "\n")
    finished(browser, replies + 1)


def finished(browser, replies):
    def done():
        return ["prompt of" in text for text in browser.texts(".assistant footer")]

    eventually(lambda: done() == [True] * replies and not browser.texts(".busy"))


def test_markdown_becomes_safe_elements_that_fit_a_phone(browser, puppet, request):
    browser.resize(375, 700)
    request.addfinalizer(lambda: browser.resize(1280, 760))
    browser.open(puppet.url)
    steer(browser, guided_choice=[MARKDOWN], reasoning_budget_tokens=0)
    browser.complaints()
    chat(browser, "Show me")
    assert browser.texts(".content h3") == ["Title"]
    assert browser.texts("td code") == ["x<y"] and browser.texts("ol ul li") == ["two"]
    assert browser.texts(".content a") == ["ok", "seen"]
    assert browser.texts(".content :is(script, img, b)") == []
    assert browser.texts(".cm-keyword") == ["def", "return"]
    assert browser.texts(".cm-comment") == ["# <b>&amp;"]
    assert browser.run("return document.documentElement.scrollWidth") == 375
    browser.run("navigator.clipboard.writeText = async (text) => { window.copied = text; }")
    browser.click(".code button")
    assert browser.run("return copied") == MARKDOWN.split("```python\n")[1].removesuffix("\n```")
    browser.click("#menu")
    browser.click("#clear")
    assert browser.texts("article") == [] and browser.complaints() == []


def test_a_conversation_is_edited_regenerated_saved_and_exported(browser, puppet):
    def asked():
        return [message["content"] for message in browser.run("return sent.at(-1).messages")]

    browser.open(puppet.url)
    browser.run("localStorage.clear(); localStorage['tessera.chat.x'] = '{\"version\": 3}'")
    browser.open(puppet.url)
    steer(browser, guided_choice=["Yes"], reasoning_budget_tokens=0)
    browser.type("[name=system]", "Be brief")
    browser.type("[name=top_k]", "7")
    chat(browser, "One")
    chat(browser, "Two")
    assert asked() == ["Be brief", "One", "Yes", "Two"]
    assert browser.run("return sent.at(-1).top_k") == 7
    browser.click("article:last-child .regenerate")
    finished(browser, 2)
    assert browser.run("return sent.length") == 3 and asked()[-1] == "Two"
    browser.click(".user .edit")
    browser.type(".editing textarea", " more")
    browser.click(".editing .apply")
    finished(browser, 1)
    assert asked() == ["Be brief", "One more"]

    browser.open(puppet.url)
    assert browser.texts(".content") == ["One more", "Yes"]
    assert browser.texts("#saved .title") == ["One more"]
    browser.run("""
        HTMLAnchorElement.prototype.click = () => {};
        URL.createObjectURL = (blob) => blob.text().then((text) => { window.exported = text; });
        window.confirm = () => true;""")
    browser.click(".export")
    exported = json.loads(eventually(lambda: browser.run("return window.exported")))
    assert (exported["version"], exported["settings"]["system"]) == (2, "Be brief")
    browser.click(".delete")
    assert browser.run("return Object.keys(localStorage)") == ["tessera.chat.x"]


def test_images_are_picked_pasted_dropped_and_saved(browser, start_server, tmp_path):
    def receive(kind, event, key, target):
        browser.run(f"""
            const [, data] = document.querySelector("#attached img").src.split(",");
            const bytes = Uint8Array.from(atob(data), (c) => c.charCodeAt(0));
            const {key} = new DataTransfer();
            {key}.items.add(new File([bytes], "b.png", {{type: "image/png"}}));
            {target}.dispatchEvent(new {event}("{kind}", {{{key}, bubbles: true}}));""")

    def widths(selector):
        return browser.run(
            f"return [...document.querySelectorAll('{selector} img')].map(i => i.naturalWidth)"
        )

    model = write_folder(read_golden("qwen3_vl"), tmp_path / "model")
    server = start_server(model, "--device", "cpu", "-t", 1, "--image-max-tokens", 16)
    picture(40, 30).save(tmp_path / "small.png")
    exif = Image.Exif()
    exif[0x112] = 6
    picture(3072, 600).save(tmp_path / "photo.jpg", exif=exif, quality=95)
    (tmp_path / "notes.png").write_text("No image.")
    browser.open(server.url)
    steer(browser, guided_choice=["Yes"], reasoning_budget_tokens=0)
    for name in "small.png", "photo.jpg", "notes.png":
        browser.type("#files", str(tmp_path / name))
    eventually(lambda: widths("#attached") == [40, 300])
    eventually(lambda: "notes.png is not an image" in browser.texts("#unreadable")[0])
    receive("paste", "ClipboardEvent", "clipboardData", "document.getElementById('prompt')")
    receive("drop", "DragEvent", "dataTransfer", "document.body")
    eventually(lambda: widths("#attached") == [40, 300, 40, 40])
    browser.click("#attached button")
    chat(browser, "Look")
    kinds = [part["type"] for part in browser.run("return sent[0].messages[0].content")]
    assert kinds == ["image_url"] * 3 + ["text"] and widths("#attached") == []
    browser.open(server.url)
    eventually(lambda: widths(".user") == [300, 40, 40])


def test_the_picker_chooses_among_several_models(browser, start_server, models_dir):
    server = start_server(None, "--models-dir", models_dir, "--models-max", 1, "--device", "cpu")
    browser.open(server.url)
    browser.run("localStorage.clear()")
    browser.open(server.url)
    steer(browser, guided_choice=["Yes"], reasoning_budget_tokens=0)
    eventually(lambda: browser.texts("#state") == ["unloaded"])
    assert browser.texts("#models option") == ["llama", "qwen"]
    chat(browser, "One")
    eventually(lambda: browser.texts("#state") == ["live"])
    browser.click("#models option:last-child")
    chat(browser, "Two")
    assert browser.run("return sent.map((body) => body.model)") == ["llama", "qwen"]
    browser.click("#models option:first-child")
    eventually(lambda: browser.texts("#state") == ["sleeping"])
