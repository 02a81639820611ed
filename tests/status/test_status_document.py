import json
import re
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from gpu_regime.core.engines import ClientTls
from gpu_regime.core.errors import InputError
from gpu_regime.server.web import api
from gpu_regime.status import client
from gpu_regime.status.view import view
from tests.support import reports

VALUES = st.sampled_from([0, -1, 1e-320, 1e9, None, "", "\x1b[2J", [], {}])


@given(st.data())
def test_any_document_is_shown_or_refused(monkeypatch, data):
    text = api.render(reports.after_clock_test()).decode()
    keys = st.sampled_from(sorted(set(re.findall(r'"(\w+)":', text))))
    changes = data.draw(st.dictionaries(keys, VALUES, max_size=2))
    document = json.loads(text, object_hook=lambda old: {k: changes.get(k, old[k]) for k in old})
    monkeypatch.setattr(client, "_get", lambda _: json.dumps(document).encode())
    with suppress(InputError):
        node, _ = client.ask(client.at_url("127.0.0.1:1", ClientTls()))
        assert [*view(node, node.gpus, 100)]
