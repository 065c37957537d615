"""An engine worker that answers from a script: `python scripted_worker.py FOLDER FD`.

FOLDER/script.json is read anew for each command, and FOLDER/commands.jsonl records the commands. A
script has `replies`, and may have `device`, `fatal` (for the files with `fatal_for` in their name),
`hold_load`, `spare_ram` or `release`. The first reply whose `when` pattern is found in the prompt
is given, once the pixels of its new images have come. It
has `text`, and may have `pause` (seconds before each token), `wait` (before the first) and `then`
("crash", "error", "hang" or "length" for the end token).
"""

import json
import os
import re
import signal
import socket
import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

import msgspec

from moe_engine import protocol
from moe_engine.model_file.header import read_gguf
from moe_engine.text.stop_strings import AnswerStops
from moe_engine.text.tokenizer import StreamDecoder, Tokenizer
from moe_engine.text.vocabulary import Vocabulary


class ScriptedWorker:
    def __init__(self, folder, connection):
        self.folder, self.connection = folder, connection
        self.lock = threading.Lock()
        self.running = {}
        self.pixels = defaultdict(SimpleQueue)  # by request
        self.seen = set()  # images' digests
        self.previous = []

    def script(self):
        return json.loads((self.folder / "script.json").read_text())

    def send(self, event):
        with self.lock:
            self.connection.sendall(protocol.encode(event))

    def run(self):
        greeting = protocol.greeting()
        release = self.script().get("release", greeting.release)
        self.send(msgspec.structs.replace(greeting, release=release))
        decoder = protocol.Decoder(protocol.Command)
        while data := self.connection.recv(1 << 20):
            for command in decoder.feed(data):
                with (self.folder / "commands.jsonl").open("ab") as record:
                    record.write(msgspec.json.encode(command) + b"\n")
                self.handle(command)

    def handle(self, command):
        match command:
            case protocol.Load():
                self.load(command.settings)
            case protocol.Generate():
                self.running[command.id] = threading.Event()
                threading.Thread(target=self.generate, args=[command], daemon=True).start()
            case protocol.Cancel() if cancelled := self.running.get(command.id):
                cancelled.set()
            case protocol.GetHoldings() | protocol.Drop():
                self.send(protocol.Holdings(id=command.id, sessions={}))
            case protocol.SetAside():
                is_refused = command.nbytes > self.script().get("spare_ram", 1 << 40)
                self.send(protocol.Configured(id=command.id, context=0, refusal="no" * is_refused))
            case protocol.Pixels():
                self.pixels[command.id].put(command)
            case protocol.GetStats():
                self.send(protocol.Stats(running=len(self.running)))

    def load(self, settings):
        self.send(protocol.Loading(stage="reading the script", fraction=0.5))
        while self.script().get("hold_load"):
            time.sleep(0.02)
        is_meant = self.script().get("fatal_for", "") in Path(settings.model_path).name
        if is_meant and (message := self.script().get("fatal")):
            self.send(protocol.Fatal(message=message))
            sys.exit(1)
        self.tokenizer = Tokenizer(Vocabulary.from_gguf(read_gguf(Path(settings.model_path))))
        device = self.script().get("device", "scripted")
        self.send(protocol.Ready(device=device, context=settings.context, notes=[]))

    def generate(self, request):
        for index, image in enumerate(request.images):
            if image.digest not in self.seen:
                self.send(protocol.WantPixels(id=request.id, index=index))
                assert len(self.pixels[request.id].get().rgb) == 3072 * image.rows * image.columns
                self.seen.add(image.digest)
        replies = self.script()["replies"]
        prompt = self.tokenizer.decode(request.prompt) if "when" in replies[0] else ""
        reply = next(r for r in replies if re.search(r.get("when", ""), prompt, re.DOTALL))
        cached = len(os.path.commonprefix([self.previous, request.prompt[:-1]]))  # noqa: RUF071
        self.previous = request.prompt
        scores = [logprobs(request, t) for t in request.prompt[1:] if request.score_prompt]
        done = len(request.prompt)
        self.send(
            protocol.Progress(id=request.id, cached_tokens=cached, done_tokens=done, scores=scores)
        )
        reason, detail = self.speak(request, reply)
        del self.running[request.id]
        self.send(
            protocol.Finished(
                id=request.id,
                reason=reason,
                detail=detail,
                cached_tokens=cached,
                prompt_seconds=0.5,
                decode_seconds=0.25,
            )
        )

    def speak(self, request, reply):
        cancelled, ending = self.running[request.id], reply.get("then")
        tokens = self.tokenizer.encode(reply["text"], special=True)
        tokens += [] if ending else [self.tokenizer.vocabulary.eos]
        stops = AnswerStops(request.stop_strings, request.reasoning)
        decoder = StreamDecoder(self.tokenizer.vocabulary)
        cancelled.wait(reply.get("wait", 0))
        for count, token in enumerate(tokens):
            if count == request.max_tokens:
                return "length", ""
            if cancelled.wait(reply.get("pause", 0)):
                return "cancelled", ""
            self.send(protocol.Token(id=request.id, token=token, logprobs=logprobs(request, token)))
            if token in request.stop_tokens:
                return "stop_string", self.tokenizer.decode([token])
            stops.feed(token, decoder.feed(token))
            if stops.found is not None:
                return "stop_string", stops.found
        if ending == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if ending == "length":
            return "length", ""
        if ending == "hang":
            cancelled.wait()
            return "cancelled", ""
        return ("error", "the disk failed") if ending else ("eos", "")


def logprobs(request, token):
    if request.top_logprobs is None:
        return None
    top = [(token, -token / 1000), (0, float("-inf"))]
    return protocol.Logprobs(chosen=-token / 1000, top=top[: request.top_logprobs])


if __name__ == "__main__":
    with suppress(ConnectionError):  # the gateway has closed its end with an event unread
        ScriptedWorker(Path(sys.argv[1]), socket.socket(fileno=int(sys.argv[2]))).run()
