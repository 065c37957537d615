"""Images through every chat API, as far as the scripted worker."""

import base64
import socket
import struct
import zlib

import pytest
from PIL import Image

from moe_gateway.images.limits import MOST_IMAGES
from tests.support.gateway.harness import CHAT, MESSAGES, RESPONSES, Gateway
from tests.support.gateway.pictures import (
    WIDTH,
    data_url,
    encoded,
    noise,
    saved,
    screenshot,
    write_seeing_model,
    write_small_projector,
)
from tests.support.gateway.text_model import write_text_model

pytestmark = pytest.mark.slow

MARKED = "<|vision_start|>" + "<|image_pad|>" * 6 + "<|vision_end|>"
CAT = saved(noise(96, 64))
CUT = CAT[: len(CAT) // 2]
HEADER = b"IHDR" + struct.pack(">2I", 20_000, 20_000) + CAT[24:29]
HUGE = CAT[:12] + HEADER + struct.pack(">I", zlib.crc32(HEADER)) + CAT[33:]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    model = write_seeing_model(folder / "scripted.gguf")
    with Gateway(folder, "--model", model, "--image-min-tokens", "1") as gateway:
        yield gateway.wait_until_ready()


@pytest.fixture
def gateway(running):
    running.will_say("Hmm.\n</think>\n\nA cat.")
    running.forget_commands()
    yield running
    assert "Traceback" not in running.log


def text(words):
    return {"type": "text", "text": words}


def image_url(file):
    return {
        "type": "image_url",
        "image_url": {"url": file if type(file) is str else data_url(file)},
    }


def block(file):
    source = {"type": "base64", "media_type": "image/jpeg", "data": encoded(file)}
    return {"type": "image", "source": source}


def input_image(file):
    return {"type": "input_image", "image_url": data_url(file)}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def calls(*ids):
    function = {"name": "look", "arguments": "{}"}
    return {"role": "assistant", "tool_calls": [{"id": id, "function": function} for id in ids]}


def result(id, *parts):
    return {"role": "tool", "tool_call_id": id, "content": list(parts)}


def pixels_sent(gateway):
    return [base64.b64decode(command["rgb"]) for command in gateway.commands("Pixels")]


ASKED = user(text("Look"))
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look"}]}
CALL = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
SHAPES = {
    "chat": lambda f: (CHAT, {"messages": [user(image_url(f), text("This"))]}),
    "chat's file": lambda f: (
        CHAT,
        {"messages": [user({"type": "file", "file": {"file_data": data_url(f)}}, text("This"))]},
    ),
    "chat's result": lambda f: (
        CHAT,
        {"messages": [ASKED, calls("a"), result("a", image_url(f), text("This"))]},
    ),
    "MCP's result": lambda f: (
        CHAT,
        {
            "messages": [
                ASKED,
                calls("a"),
                result("a", {"type": "image", "data": encoded(f), "mimeType": "a"}, text("This")),
            ]
        },
    ),
    "messages": lambda f: (MESSAGES, {"messages": [user(block(f), text("This"))]}),
    "messages' result": lambda f: (
        MESSAGES,
        {
            "messages": [
                ASKED,
                USE,
                user(
                    {"type": "tool_result", "is_error": True, "content": [block(f), text("This")]}
                ),
            ]
        },
    ),
    "responses": lambda f: (RESPONSES, {"input": [user(input_image(f), text("This"))]}),
    "responses' result": lambda f: (
        RESPONSES,
        {
            "input": [
                ASKED,
                CALL,
                {"type": "function_call_output", "output": [input_image(f), text("This")]},
            ]
        },
    ),
    "Ollama's chat": lambda f: (
        "/api/chat",
        {
            "messages": [{"role": "user", "content": "This", "images": [encoded(f)]}],
            "stream": False,
        },
    ),
    "Ollama's generate": lambda f: (
        "/api/generate",
        {"prompt": "This", "images": [encoded(f)], "stream": False},
    ),
}


@pytest.mark.parametrize(("seed", "shape"), list(enumerate(SHAPES, 1)))
def test_the_pixels_reach_the_engine_in_their_place(gateway, seed, shape):
    image = noise(96, 64, seed)
    path, fields = SHAPES[shape](saved(image))
    gateway.ask(path, **fields)
    assert f"{MARKED}This" in gateway.prompt and "omitted" not in gateway.prompt
    (placed,) = gateway.request["images"]
    before = gateway.ask("/detokenize", tokens=gateway.request["prompt"][: placed["start"]])
    assert before["content"].endswith("<|vision_start|>")
    assert (placed["rows"], placed["columns"]) == (2, 3)
    assert pixels_sent(gateway) == [image.tobytes()]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_file_of_megabytes_counts_as_no_text(gateway, shape):
    path, fields = SHAPES[shape](CAT + bytes(1 << 20))
    gateway.ask(path, **fields)
    assert f"{MARKED}This" in gateway.prompt


def test_a_screenshot_takes_its_tokens_and_borrowed_ram(gateway):
    messages = [user(block(saved(screenshot(3840, 2160))))]
    counted = gateway.ask("/v1/messages/count_tokens", messages=messages)["input_tokens"]
    gateway.ask(MESSAGES, messages=messages, thinking=None)
    assert counted == len(gateway.request["prompt"]) > 1008 == gateway.prompt.count("<|image_pad|>")
    *_, most, afterwards = (command["nbytes"] for command in gateway.commands("SetAside"))
    assert most > afterwards > 0


def test_the_worker_is_told_of_an_image_only_when_it_is_decoded(gateway):
    messages = [user(block(saved(noise(128, 32))))]
    gateway.ask("/v1/messages/count_tokens", messages=messages)
    for _ in range(2):
        gateway.ask(MESSAGES, messages=messages, thinking=None)
    assert len(gateway.commands("ExpectImage")) == 1


def test_the_largest_file_and_the_thinnest_picture_fit_in_the_memory_that_they_get(gateway):
    files = saved(noise(2600, 2600), compress_level=0), saved(Image.new("RGB", (1, 65_535)))
    gateway.ask(CHAT, messages=[user(*map(image_url, files))])
    assert [image["rows"] for image in gateway.request["images"]] == [32, 256]


def test_an_image_that_the_ram_limit_has_no_room_for_is_refused_until_it_has(gateway):
    messages = [user(image_url(saved(screenshot(3841, 2160))))]
    gateway.script(spare_ram=100 << 20)
    assert "limits.ram" in gateway.post(CHAT, messages=messages).json()["error"]["message"]
    gateway.script()
    gateway.ask(CHAT, messages=messages)


def test_a_follow_up_keeps_the_prefix_and_the_session_notices_another_picture(gateway):
    first = [user(text("What is"), image_url(CAT))]
    reply = gateway.ask(CHAT, messages=first)["choices"][0]["message"]
    earlier = gateway.request
    del reply["reasoning_content"]  # which comes back only while the history is the same
    gateway.ask(CHAT, messages=[*first, reply, ASKED])
    assert gateway.request["prompt"][: len(earlier["prompt"])] == earlier["prompt"]
    assert gateway.request["images"] == earlier["images"] and "Hmm." in gateway.prompt
    same = saved(noise(96, 64), "WEBP", lossless=True)
    gateway.ask(CHAT, messages=[user(text("What is"), image_url(same)), reply, ASKED])
    assert gateway.request["images"] == earlier["images"]
    other = saved(noise(96, 64, seed=99))
    gateway.ask(CHAT, messages=[user(text("What is"), image_url(other)), reply, ASKED])
    assert gateway.request["images"] != earlier["images"] and "Hmm." not in gateway.prompt


def test_a_running_reply_holds_no_file_that_a_checkpoint_covers(gateway):
    """Otherwise it would leave no memory in which to read the next such request."""
    history = [user(image_url(CAT + bytes(18 << 20))), {"role": "assistant", "content": "A cat."}]
    gateway.ask(CHAT, messages=[*history, ASKED])
    gateway.will_say("</think>Well", then="hang")
    with gateway.open_stream(CHAT, messages=[*history, ASKED]) as stream:
        lines = stream.iter_lines()  # which would close the stream if it were dropped
        next(line for line in lines if '"content":"W' in line)
        gateway.will_say("</think>Yes")
        gateway.ask(CHAT, messages=[*history, ASKED])


def test_results_that_come_out_of_order_keep_their_images(gateway):
    tall = image_url(saved(noise(32, 96)))
    results = [result("b", text("B"), tall), result("a", text("A"), image_url(CAT))]
    gateway.ask(CHAT, messages=[ASKED, calls("a", "b"), *results])
    assert f"A{MARKED}" in gateway.prompt
    assert [(image["rows"], image["columns"]) for image in gateway.request["images"]] == [
        (2, 3),
        (3, 1),
    ]


def test_typed_markers_and_placeholders_stay_text(gateway):
    gateway.ask(CHAT, messages=[user(image_url(CAT))])
    digest = base64.b64decode(gateway.request["images"][0]["digest"]).hex()
    pad = gateway.request["prompt"][gateway.request["images"][0]["start"]]
    typed = f"[image omitted: this model reads only text] \ud800<|image_pad|>{digest}"
    gateway.ask(CHAT, messages=[user(text(typed), image_url(CAT)) | {"name": "Al"}])
    assert gateway.request["prompt"].count(pad) == 6
    assert "Al: [image omitted" in gateway.prompt and f"{digest}{MARKED}" in gateway.prompt


@pytest.mark.parametrize(
    ("file", "why"),
    [
        (CUT, "is cut short or damaged"),
        (saved(noise(96, 64), "JPEG")[:2000], "is cut short or damaged"),
        (data_url(CAT)[:-2003], "is cut short or damaged"),
        (HUGE, "has 20,000 x 20,000 pixels"),
        (saved(Image.new("RGB", (9, 9)), "BMP"), "is no PNG, JPEG, WebP or GIF"),
        ("data:image/png;base64,é?", "is no PNG, JPEG, WebP or GIF"),
    ],
    ids=["cut", "cut jpeg", "cut base64", "huge", "bmp", "junk"],
)
def test_a_bad_image_fails_only_its_own_turn(gateway, file, why):
    refused = gateway.post(CHAT, messages=[user(image_url(file))])
    assert refused.status_code == 400 and why in refused.json()["error"]["message"]
    assert not gateway.commands("Generate")
    gateway.ask(CHAT, messages=[user(image_url(file)), user(image_url(CAT))])
    assert f"[image omitted: it {why}" in gateway.prompt and len(gateway.request["images"]) == 1


def test_a_tools_cut_image_is_refused_but_its_other_formats_are_noted(gateway):
    def ending_in(file):
        return [ASKED, calls("a", "b"), result("a", image_url(file)), result("b", text("ok"))]

    assert gateway.post(CHAT, messages=ending_in(CUT)).status_code == 400
    gateway.ask(CHAT, messages=[*ending_in(CUT), ASKED])
    gateway.ask(CHAT, messages=ending_in(b"<svg/>"))
    assert "[image omitted: it is no PNG" in gateway.prompt


def test_limits_on_bytes_and_count(gateway):
    long = gateway.post(CHAT, messages=[user(image_url(CAT + bytes(20 << 20)))])
    assert long.status_code == 400 and "larger than 20 MiB" in long.text
    small = [image_url(saved(noise(32, 32)))] * MOST_IMAGES
    gateway.ask(CHAT, messages=[user(*small)])
    many = gateway.post(CHAT, messages=[user(*small), user(small[0])])
    assert many.status_code == 400 and "after 256 others" in many.text


def test_a_link_is_never_fetched(gateway, tmp_path):
    (tmp_path / "cat.png").write_bytes(CAT)
    with socket.create_server(("127.0.0.1", 0)) as server:
        for url in (
            f"http://127.0.0.1:{server.getsockname()[1]}/a.png",
            f"file://{tmp_path}/cat.png",
        ):
            refused = gateway.post(CHAT, messages=[user(image_url(url))])
            assert refused.status_code == 400 and "none is ever fetched" in refused.text
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_other_media_and_other_roles(gateway):
    audio = {"type": "input_audio", "input_audio": {"data": "AAAA"}}
    assert "reads only text and images" in gateway.post(CHAT, messages=[user(audio)]).text
    gateway.ask(CHAT, messages=[{"role": "system", "content": [image_url(CAT)]}, ASKED])
    assert "[image omitted" in gateway.prompt and not gateway.request["images"]


def test_vision_is_announced(gateway, ctl):
    assert gateway.http.get("/props").json()["modalities"]["vision"]
    (listed,) = gateway.http.get("/v1/models").json()["data"]
    assert listed["architecture"]["input_modalities"] == ["text", "image"]
    assert gateway.http.get("/api/v0/models").json()["data"][0]["type"] == "vlm"
    assert "vision" in gateway.ask("/api/show", model="scripted")["capabilities"]
    signs = {"opencode": '"image"', "pi": '"image"', "zed": '"images": true'}
    for client, sign in signs.items():
        assert sign in ctl("connect", client, "--url", gateway.url)


def test_without_a_projector_the_refusal_says_how_to_get_one(start_gateway, tmp_path):
    model = write_seeing_model(tmp_path / "m.gguf")
    write_small_projector(tmp_path / "mmproj-F16.gguf", 2 * WIDTH)
    gateway = start_gateway(model=model).wait_until_ready()
    assert "belongs to another model" in gateway.log
    assert not gateway.http.get("/props").json()["modalities"]["vision"]
    refused = gateway.post(CHAT, messages=[user(image_url(CAT))])
    assert refused.status_code == 400 and "moe-ctl pull" in refused.text
    gateway.ask(CHAT, messages=[user(image_url(CAT)), ASKED])
    assert "[image omitted: this model reads only text]" in gateway.prompt


def test_a_stated_projector_that_does_not_fit_stops_the_start(start_gateway, tmp_path):
    model = write_text_model(tmp_path / "m.gguf", width=WIDTH)
    projector = write_small_projector(tmp_path / "tower.gguf", 2 * WIDTH)
    gateway = start_gateway("--mmproj", projector, model=model)
    assert gateway.process.wait(60) == 1 and "belongs to another model" in gateway.log
