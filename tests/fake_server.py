"""A small OpenAI-compatible server on loopback. Its model reads an image's shade, if the image is sharp enough.

`python tests/fake_server.py SECONDS` runs one that takes so long for every reply, and prints its endpoint.
"""

import json
import math
import sys
import threading
import time
from base64 import b64decode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO

from PIL import Image

from visual_depth import Sample

SIDE = 448


def shade(index, side=SIDE):
    return Image.new("RGB", (side, side), (index, 0, 0))


def shades(count, truth=True):
    return [Sample(str(index), shade(index), "Which shade?", truth=[str(index)] * truth) for index in range(count)]


def is_probe(body):
    return "Describe the image." in str(body["messages"][-1]["content"])[-60:]


def images_in(body):
    """The files of a request's images."""
    parts = (
        part for message in body["messages"] if isinstance(message.get("content"), list) for part in message["content"]
    )
    urls = (part["image_url"] for part in parts if "image_url" in part)
    return [b64decode((url if isinstance(url, str) else url["url"]).partition(",")[2]) for url in urls]


def shade_in(body):
    """The shade and the side of a request's image, or None twice."""
    for file in images_in(body):
        image = Image.open(BytesIO(file)).convert("RGB")
        return image.getpixel((image.width // 2, image.height // 2))[0], image.width
    return None, None


class FakeServer(ThreadingHTTPServer):
    """It honours `max_pixels` and ignores `detail`. An image that it has seen takes no time."""

    daemon_threads, request_queue_size = True, 128

    def __init__(self, name="fake", seconds=0.0, seconds_a_token=0.0, key=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.name, self.seconds, self.seconds_a_token, self.key = name, seconds, seconds_a_token, key
        self.sharp, self.pixels_a_token, self.gives_logprobs = 200, 28 * 28, True
        self.fault = lambda body, number: None
        """Returns a status with its JSON and headers, or changes to the choice, or None. It sees no probe."""
        self.quirk = lambda body, answer: None
        """Changes any answer in place, or returns a status with its JSON and headers."""
        self.listing = None
        self.requests, self.headers, self.seen, self.tokens = [], [], set(), 0
        self.asked = self.in_flight = self.most_in_flight = 0
        self.lock, self.awake = threading.Lock(), threading.Event()
        self.awake.set()
        self.endpoint = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.is_closed = True
        self.awake.set()
        self.shutdown()
        self.server_close()

    is_closed = False

    def handle_error(self, request, client_address):
        pass

    @property
    def questions(self):
        """Its requests, but for the probes."""
        return [body for body in self.requests if not is_probe(body)]

    def completion(self, body):
        files, tokens, text, sureness = images_in(body), 10, "unknown", 0.5
        for file in files:
            image = Image.open(BytesIO(file)).convert("RGB")
            pixels = min(image.width * image.height, body.get("mm_processor_kwargs", {}).get("max_pixels", math.inf))
            tokens += pixels // self.pixels_a_token
            if pixels >= self.sharp**2:
                text, sureness = str(image.getpixel((image.width // 2, image.height // 2))[0]), 0.99
        key = (*files, tokens)
        time.sleep(self.seconds + self.seconds_a_token * tokens * (key not in self.seen))
        self.seen.add(key)
        logprobs = {"content": [{"token": text, "logprob": math.log(sureness)}]} if self.gives_logprobs else None
        choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop", "logprobs": logprobs}
        with self.lock:
            self.tokens += tokens + 2
        return {"model": self.name, "choices": [choice], "usage": {"prompt_tokens": tokens, "completion_tokens": 2}}


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def do_GET(self):
        listed = {"data": [{"id": self.server.name, "created": time.time()}]}
        self._answer(lambda: self.server.listing or (200, listed, {}))

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(body)
            server.in_flight += 1
            server.asked += not is_probe(body)
            number, server.most_in_flight = server.asked, max(server.most_in_flight, server.in_flight)

        def reply():
            try:
                if isinstance(fault := None if is_probe(body) else server.fault(body, number), tuple):
                    return fault
                answer = server.completion(body)
                answer["choices"][0] |= fault or {}
                return server.quirk(body, answer) or (200, answer, {})
            finally:
                with server.lock:
                    server.in_flight -= 1

        self._answer(reply)

    def _answer(self, reply):
        server, given = self.server, self.headers["Authorization"]
        server.headers.append(dict(self.headers))
        server.awake.wait()
        if server.is_closed:
            self.close_connection = True
            return
        refused = server.key and given != f"Bearer {server.key}"
        status, answer, headers = (401, {"error": {"message": f"Incorrect key: {given}"}}, {}) if refused else reply()
        data = json.dumps(answer).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(data), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)


if __name__ == "__main__":
    print(FakeServer(seconds=float(sys.argv[1])).endpoint, flush=True)
    sys.stdin.read()
