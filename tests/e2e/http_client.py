"""Plain HTTP, for what the official clients hide: statuses, headers, events and sockets."""

import http.client
import json
from contextlib import closing

from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.harness import TIMEOUT


class Http:
    def __init__(self, server, headers=None):
        self.address = server.endpoint["http"]
        self.url = f"http://{self.address}"
        self._headers = headers or {}

    def send(self, path, body=None, headers=None):
        """Returns the connection, with the answer unread. A body of bytes goes as it is."""
        connection = http.client.HTTPConnection(self.address, timeout=TIMEOUT)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        method = "GET" if body is None else "POST"
        connection.request(method, path, data, self._headers | (headers or {}))
        return connection

    def fetch(self, *request, **options):
        """The response, with its `text`."""
        with closing(self.send(*request, **options)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
        return response

    def json(self, path, body=None):
        response = self.fetch(path, body)
        assert response.status == 200, response.text
        assert response.headers["Content-Type"] == "application/json"
        return json.loads(response.text)

    def events(self, path, body):
        response = self.fetch(path, body)
        assert response.status == 200, response.text
        assert response.headers["Content-Type"].startswith("text/event-stream")
        return parse_events(response.text)

    def samples(self):
        families = text_string_to_metric_families(self.fetch("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        (value,) = [
            sample.value
            for sample in self.samples()
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        return value


def parse_events(text):
    *events, rest = text.split("\n\n")
    assert rest == ""
    assert all(event.startswith("data: ") and len(event.splitlines()) == 1 for event in events)
    data = [event.removeprefix("data: ") for event in events]
    return [item if item == "[DONE]" else json.loads(item) for item in data]
