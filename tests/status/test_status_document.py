import json
import re

from hypothesis import given
from hypothesis import strategies as st

from gpu_regime.server.web import api
from gpu_regime.status import output
from tests.status.test_status import status
from tests.support import reports

VALUES = st.sampled_from([0, -1, 1e-320, 1e9, 1e17, 10**30, None, "", "\x1b[2J", [], {}])


@given(st.data())
def test_any_document_is_shown_or_refused(monkeypatch, data):
    text = api.render(reports.after_clock_test()).decode()
    keys = st.sampled_from(sorted(set(re.findall(r'"(\w+)":', text))))
    changes = data.draw(st.dictionaries(keys, VALUES, max_size=2))
    document = json.loads(text, object_hook=lambda old: {k: changes.get(k, old[k]) for k in old})
    monkeypatch.setattr(output, "ask", lambda _: json.dumps(document).encode())
    result = status("--url", "127.0.0.1:1", "--gpu", "0", "--gpu", "1")
    assert (result.exit_code, bool(result.stdout)) in ((0, True), (2, False))
    assert "\x1b" not in result.output
