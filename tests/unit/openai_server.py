"""A small OpenAI-compatible server on loopback, for the probe's tests of HTTP and of verdicts."""

import contextlib
import json
import random
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def score(context):
    """The model: a token is a character, and the next one depends on the whole context."""
    rng = random.Random(zlib.crc32(context.encode()))
    return dict(zip(rng.sample("abcdefghijklmnop", 3), (-0.2, -3.0, -3.5), strict=True))


class Fake(ThreadingHTTPServer):
    request_queue_size = 64
    logprobs = completions = streams = True
    context = 600  # never stated, only enforced
    queue = None  # requests beyond this many are turned away
    key = redirect = metrics = None
    crowded = None  # gets the prompt and the tokens of a request in a crowd, and returns tokens
    decoded = None  # the same, for every request
    model = staticmethod(score)  # gives the likeliest tokens after a context, the chosen one first
    fails = None  # gets the request and its prompt, and may return a status and a message

    def __init__(self, seats=64, **settings):
        super().__init__(("127.0.0.1", 0), Handler)
        vars(self).update(settings)
        self.url = f"127.0.0.1:{self.server_port}"
        self.seats, self.running = threading.Semaphore(seats), set()
        self.keys, self.prompts = set(), []

    def handle_error(self, *_):
        pass


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Location", self.server.redirect or "")
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def do_GET(self):
        fake, given = self.server, self.headers["Authorization"]
        fake.keys.add(given)
        if fake.redirect:
            self.reply(307, "")
        elif fake.key and given != f"Bearer {fake.key}":
            self.reply(401, {"error": {"message": f"{given} is wrong"}})
        elif self.path == "/v1/models":
            self.reply(200, {"data": [{"id": "fake\x1b[2J"}]})
        elif self.path == "/metrics" and fake.metrics:
            self.reply(200, fake.metrics(len(fake.prompts)), "text/plain")
        else:
            self.reply(404, "")

    def do_POST(self):
        fake, chat = self.server, "chat" in self.path
        fake.keys.add(self.headers["Authorization"])
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = "".join(m["content"] for m in body["messages"]) if chat else body["prompt"]
        if not (chat or fake.completions):
            return self.reply(404, "")
        if len(prompt) + body["max_tokens"] > fake.context:
            return self.reply(400, {"error": {"message": f"over the context: {prompt}"}})
        if failure := fake.fails and fake.fails(body, prompt):
            return self.reply(failure[0], {"error": {"message": failure[1]}})
        if fake.queue and len(fake.running) >= fake.queue:
            return self.reply(503, {"error": f"full \x1b[31m {self.headers['Authorization']}"})
        fake.prompts.append(prompt)
        fake.running.add(self)
        try:
            with fake.seats:
                return self.answer(body, prompt, chat)
        finally:
            fake.running.discard(self)

    def answer(self, body, prompt, chat):
        fake, tokens, text = self.server, [], prompt
        self.scores = fake.logprobs and body.get("logprobs")
        for _ in range(body["max_tokens"]):
            top = fake.model(text)
            tokens.append((next(iter(top)), top))
            text += tokens[-1][0]
        usage = {"prompt_tokens": len(prompt)}
        if body.get("echo"):
            echoed = [(c, {c: -9.0} | fake.model(prompt[:n])) for n, c in enumerate(prompt)]
            tokens = echoed + tokens
        elif fake.decoded:
            tokens = fake.decoded(prompt, tokens)
        # Only the probe's workload asks for so many, and its crowd needs a moment to gather.
        working = body["max_tokens"] > 3 and fake.streams
        time.sleep(0.004 * working)
        crowded = len(fake.running) > 1
        if crowded and fake.crowded:
            tokens = fake.crowded(prompt, tokens)
        if not (body.get("stream") and fake.streams):
            fake.running.discard(self)
            return self.reply(200, {"choices": [self.choice(tokens, chat)], "usage": usage})
        self.reply(200, "", "text/event-stream")
        for token in tokens or []:
            self.event({"choices": [self.choice([token], chat)], "usage": usage})
            time.sleep(0.02 * (len(fake.running) > 1))
        fake.running.discard(self)
        return None if tokens is None else self.wfile.write(b"data: [DONE]\n\n")

    def event(self, data):
        self.wfile.write(f"data: {json.dumps(data)}\r\n\r\n".encode())

    def choice(self, tokens, chat):
        text = "".join(token for token, _ in tokens)
        if chat:
            content = [
                {
                    "token": token,
                    "logprob": top[token],
                    "top_logprobs": [{"token": k, "logprob": v} for k, v in top.items()],
                }
                for token, top in tokens
            ]
            said, logprobs = {"message": {"content": text}}, {"content": content}
        else:
            said = {"text": text}
            logprobs = {
                "tokens": [token for token, _ in tokens],
                "token_logprobs": [top[token] for token, top in tokens],
                "top_logprobs": [top for _, top in tokens],
            }
        return said | {"logprobs": logprobs if self.scores else None}


@contextlib.contextmanager
def serving(**settings):
    with Fake(**settings) as fake:
        threading.Thread(target=fake.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield fake
        finally:
            fake.shutdown()
