import json
import math

import pytest

from gpu_regime.collectors.query_result import QueryError, ReplyError, parse_reply


def reply(*result, **rest):
    return json.dumps({"status": "success", "data": {"result": result}, **rest})


def test_a_matrix_and_a_vector_both_give_points():
    matrix = {"metric": {"gpu": "0"}, "values": [[10, "0.5"], [20.5, "+Inf"]]}
    vector = {"metric": {}, "value": [10, "3"]}
    assert parse_reply(reply(matrix, vector)) == (
        [({"gpu": "0"}, [(10, 0.5), (20.5, math.inf)]), ({}, [(10, 3)])],
        (),
    )


def test_an_incomplete_answer_says_so():
    assert parse_reply(reply(warnings=["store down"])).warnings == ("store down",)
    assert parse_reply(reply(isPartial=True)).warnings == ("some storage nodes did not answer",)


def test_a_failed_query_gives_the_servers_words():
    with pytest.raises(QueryError, match="too many samples"):
        parse_reply('{"status": "error", "errorType": "execution", "error": "too many samples"}')


@pytest.mark.parametrize(
    "text", ["<html>", "{}", "[]", b"\xff", reply({"values": [[1, "high"]]}), reply({"values": 1})]
)
def test_anything_else_is_refused(text):
    with pytest.raises(ReplyError):
        parse_reply(text)
