"""A simulated reverse proxy on loopback, which sends each request to the next of its servers."""

import threading
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count


class _Forward(BaseHTTPRequestHandler):
    def do_GET(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not (urls := proxy.urls):
            self.send_error(502)
            return
        headers = {name: value for name, value in self.headers.items() if proxy.keeps_host or name != "Host"}
        upstream = HTTPConnection(urls[next(proxy.turns) % len(urls)].removeprefix("http://"), timeout=120)
        with suppress(OSError):
            upstream.request(self.command, self.path, body, headers)
            reply = upstream.getresponse()
            content = reply.read()
            self.send_response_only(reply.status)
            for name, value in reply.getheaders():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)
        upstream.close()

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def reverse_proxy(*, keeps_host=True):
    """Set its `urls`. Without `keeps_host` it puts a server's own address in Host, as nginx does by default."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Forward) as proxy:
        proxy.urls, proxy.turns, proxy.keeps_host = [], count(), keeps_host
        proxy.url = f"http://127.0.0.1:{proxy.server_port}"
        proxy.block_on_close = False
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
