"""A small server that answers as `vllm serve` 0.32 does, from the stock transformers forward.

Like vLLM, it fills in what a request leaves out from a generation config, keeps what it cached from earlier
weights, forgets all that it was given when it restarts, and has only the routes that its flags turn on.
"""

import copy
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

GENERATION_CONFIG = {"temperature": 0.3, "top_k": 2, "repetition_penalty": 3.0}
MAX_NEW_TOKENS = 5


class Refusal(Exception):
    """A status and a message. Without a status, the connection is dropped."""


class StandIn(ThreadingHTTPServer):
    """`before(path, body)` runs ahead of each request, to watch it or to make it fail."""

    request_queue_size = 512

    def __init__(self, model, *, routes=True, processed=True, key=None, max_model_len=128, reads=True):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.start, self.tokenizer = (
            AutoModelForCausalLM.from_pretrained(model),
            AutoTokenizer.from_pretrained(model),
        )
        # On a CPU, vLLM multiplies by a packed copy of a tied output layer.
        self.start.lm_head.weight = copy.deepcopy(self.start.lm_head.weight)
        self.routes, self.processed, self.key = routes, processed, key
        self.max_model_len, self.reads = max_model_len, reads
        self.before, self.calls, self.lock = lambda path, body: None, Counter(), threading.Lock()
        self.restart()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """A client that gave up has closed its connection."""

    def restart(self):
        self.model, self.adapters, self.version, self.cache = copy.deepcopy(self.start), {}, "default", {}

    def answer(self, path, body):
        self.calls[path] += 1
        match path:
            case "/v1/completions":
                return {"choices": [self._complete(body)]}
            case "/v1/models":
                base = {"id": "base", "root": "base", "max_model_len": self.max_model_len}
                return {
                    "data": [base, *({"id": name, "root": root} for name, (root, _) in self.adapters.items())]
                }
            case _ if not self.routes:
                raise Refusal(404, "Not Found")
            case "/v1/load_lora_adapter":
                if body["lora_name"] in self.adapters:
                    raise Refusal(400, "The lora adapter has already been loaded.")
                if not self.reads:
                    raise Refusal(404, f"No adapter found for {body['lora_path']}")
                adapted = PeftModel.from_pretrained(
                    copy.deepcopy(self.model), body["lora_path"], torch_device="cpu"
                )
                self.adapters[body["lora_name"]] = body["lora_path"], adapted
                return "Success"
            case "/v1/unload_lora_adapter":
                if not self.adapters.pop(body["lora_name"], None):
                    raise Refusal(404, "The lora adapter cannot be found.")
                return "Success"
            case "/collective_rpc" if body["method"] == "reload_weights":
                if not self.reads:
                    raise Refusal(500, "Cannot find any model weights")
                self.model = copy.deepcopy(self.model)
                for file in Path(body["kwargs"]["weights_path"]).glob("*.safetensors"):
                    assert not self.model.load_state_dict(load_file(file), strict=False).unexpected_keys
                return {"results": [None]}
            case "/update_weight_version":
                self.version = body["new_version"]
                return {"success": True}
            case "/weight_info":
                return {"weight_version": self.version}
        raise Refusal(404, "Not Found")

    @torch.no_grad()
    def _complete(self, body):
        body, ids, logprobs = GENERATION_CONFIG | body, list(body["prompt"]), []
        if body["model"] not in ("base", *self.adapters):
            raise Refusal(404, "The model does not exist.")
        if len(ids) + body["max_tokens"] > self.max_model_len:
            raise Refusal(400, f"This model's maximum context length is {self.max_model_len} tokens.")
        model = self.model if body["model"] == "base" else self.adapters[body["model"]][1]
        model = self.cache.setdefault((body["model"], body.get("cache_salt"), *ids), model)
        ends = {*body["stop_token_ids"], *([] if body.get("ignore_eos") else [self.tokenizer.eos_token_id])}
        generator = torch.Generator().manual_seed(body["seed"])
        for _ in range(min(body["max_tokens"], MAX_NEW_TOKENS)):
            raw = model(torch.tensor([ids])).logits[0, -1].float()
            logits, penalty = raw.clone(), body["repetition_penalty"]
            logits[ids] = torch.where(raw[ids] > 0, raw[ids] / penalty, raw[ids] * penalty)
            if body["top_k"]:
                logits[logits < logits.topk(body["top_k"]).values[-1]] = -torch.inf
            logits /= body["temperature"] or 1
            drawn = torch.multinomial(logits.softmax(0), 1, generator=generator)
            ids.append(int(drawn if body["temperature"] else logits.argmax()))
            logprobs.append((logits if self.processed else raw).log_softmax(0)[ids[-1]].item())
            text = self.tokenizer.decode(ids[len(body["prompt"]) :])
            if ids[-1] in ends or any(string in text for string in body["stop"]):
                break
        return {
            "token_ids": ids[len(body["prompt"]) :] if body.get("return_token_ids") else None,
            "logprobs": None if body.get("logprobs") is None else {"token_logprobs": logprobs},
        }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        try:
            if (
                server.key
                and self.path.startswith("/v1")
                and self.headers["Authorization"] != f"Bearer {server.key}"
            ):
                raise Refusal(401, "Unauthorized")
            with server.lock:
                server.before(self.path, body)
                status, reply = 200, server.answer(self.path, body)
        except Refusal as refusal:
            if not refusal.args:
                return
            status, reply = refusal.args[0], {"error": {"message": refusal.args[1]}}
        self.send_response(status)
        self.end_headers()
        self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass
