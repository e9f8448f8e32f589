"""`infersan verify` in this process, and what its tests put between it and a real server."""

import contextlib
import io
import json
import shutil
import threading
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from infersan import cli

Json = dict[str, Any]
SHORT = "--max-tokens=12", "--concurrency=4", "--prompt-tokens=100"


def run(*arguments: object) -> tuple[int, str, str]:
    """The exit code, the output and the standard error."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = cli.main(["verify", *map(str, arguments)])
    return code, out.getvalue(), err.getvalue()


def verify(*arguments: object) -> Json:
    code, out, err = run("--json", *arguments)
    assert out, err
    outcome = json.loads(out)
    assert outcome["exit_code"] == code
    return outcome


def edited(model: str, folder: Path, name: str, edit: Callable[[Json], object]) -> Path:
    """A copy of the checkpoint, with one of its JSON files edited in place."""
    shutil.copytree(model, folder)
    content = json.loads((folder / name).read_text())
    edit(content)
    (folder / name).write_text(json.dumps(content))
    return folder


@contextlib.contextmanager
def gateway(
    url: str,
    request: Callable[[str, Json], int | None] = lambda route, body: None,
    reply: Callable[[Json], object] = lambda body: None,
) -> Iterator[str]:
    """A proxy on loopback. Both functions edit in place; `request` may refuse with a status."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_: object) -> None:
            pass

        def do_GET(self) -> None:
            self.forward(None)

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if status := request(self.path, body):
                self.answer(status, {"error": {"message": "refused \x1b[2J"}})
            else:
                self.forward(json.dumps(body).encode())

        def forward(self, data: bytes | None) -> None:
            sent = urllib.request.Request(
                url + self.path, data, {"Content-Type": "application/json"}
            )
            try:
                response = direct.open(sent, timeout=300)
            except urllib.error.HTTPError as error:
                response = error
            with response:
                body = json.load(response)
            if data and response.status == 200:
                reply(body)
            self.answer(response.status, body)

        def answer(self, status: int, body: Json) -> None:
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def refusing(*fields: str) -> Callable[[str, Json], int | None]:
    """As a server that knows none of these fields, and is strict."""
    return lambda _, body: 400 if set(fields) & set(body) else None


def norm_not_loaded() -> None:
    """For `LAB_FAULT`: vLLM leaves one weight as zeros, which is how fresh memory often reads."""
    from lab.faults import patch

    @patch("vllm.model_executor.model_loader.base_loader:BaseModelLoader.load_model")
    def _(load: Any, _: Any, args: Any, kwargs: Any) -> Any:
        model = load(*args, **kwargs)
        model.get_parameter("model.layers.1.input_layernorm.weight").data.zero_()
        return model
