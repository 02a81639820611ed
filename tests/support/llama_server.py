"""The real llama-server on loopback, running a small model of random weights."""

import contextlib
import json
import subprocess
import urllib.request

import gguf
import numpy

from tests.support.components import program
from tests.support.waiting import free_port, wait_until

CONTEXT_TOKENS = 32768
_WIDTH, _HIDDEN, _LAYERS, _HEADS = 256, 1024, 4, 4


def write_model(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(CONTEXT_TOKENS)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_HIDDEN)
    writer.add_block_count(_LAYERS)
    writer.add_head_count(_HEADS)
    writer.add_head_count_kv(_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    words = ["<unk>", "<s>", "</s>", *(f"w{number}" for number in range(253))]
    kinds = [gguf.TokenType.UNKNOWN] + [gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.NORMAL] * 253
    words += [f"<0x{byte:02X}>" for byte in range(256)]
    kinds += [gguf.TokenType.BYTE] * 256
    writer.add_tokenizer_model("llama")
    writer.add_token_list(words)
    writer.add_token_types(kinds)
    writer.add_token_scores([0.0] * len(words))
    shapes = {"token_embd": (len(words), _WIDTH), "output_norm": (_WIDTH,)}
    for layer in range(_LAYERS):
        block = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (_WIDTH, _WIDTH))
        block |= dict.fromkeys(("attn_norm", "ffn_norm"), (_WIDTH,))
        block |= dict.fromkeys(("ffn_gate", "ffn_up"), (_HIDDEN, _WIDTH))
        block["ffn_down"] = (_WIDTH, _HIDDEN)
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
    random = numpy.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", random.normal(0, 0.05, shape).astype(numpy.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextlib.contextmanager
def llama_server(folder, *options):
    """Yields the server's URL, with no path."""
    command = program("llama-server")
    write_model(folder / "model.gguf")
    port = free_port()
    arguments = ["--model", folder / "model.gguf", "--host", "127.0.0.1", "--port", str(port)]
    arguments += ["--metrics", "--offline", "--threads", "1", "--parallel", "1", "--cache-ram", "0"]
    arguments += ["--ctx-size", str(CONTEXT_TOKENS), "--batch-size", "32", *options]
    log = folder / "llama-server.log"
    with log.open("wb") as output:
        process = subprocess.Popen([command, *arguments], stdout=output, stderr=output)
    url = f"http://127.0.0.1:{port}"

    def is_ready():
        assert process.poll() is None, log.read_text(errors="replace")
        with contextlib.suppress(OSError), _open(f"{url}/health"):
            return True

    try:
        wait_until(is_ready, "llama-server to load its model")
        yield url
    finally:
        process.kill()
        process.wait()


def complete(url, prompt_tokens, output_tokens):
    """The server's own timings of one request."""
    request = {
        "prompt": [3 + position % 250 for position in range(prompt_tokens)],
        "n_predict": output_tokens,
        "ignore_eos": True,
        "cache_prompt": False,
        "logit_bias": [[token, False] for token in range(256, 512)],  # lone bytes are not UTF-8
    }
    with _open(f"{url}/completion", json.dumps(request).encode()) as reply:
        return json.load(reply)["timings"]


def _open(url, body=None):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return opener.open(url, body, timeout=200)
