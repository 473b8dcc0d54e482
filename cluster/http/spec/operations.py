"""What each route takes and answers. A test holds this table to the application's routes."""

from lorafleet.cluster.http.routes import (
    adapters,
    admin,
    tokenize,
    usage_audit,
    verify,
    vllm_sglang,
)
from lorafleet.cluster.http.spec import openai_responses as o
from lorafleet.cluster.http.spec import responses as a
from lorafleet.cluster.http.spec.operation import Operation, Shape
from lorafleet.cluster.params import fields, generation

_VERDICTS = (
    "invalid_adapter unsupported unknown_module shape_mismatch rank_too_high non_finite "
    "applies_nowhere partial_coverage no_effect"
)
_BARRED = "applies_nowhere partial_coverage rank_too_high"
_NO_ADAPTER = {404: "adapter_not_found"}
_NO_TENANT = {404: "tenant_not_found"}
_NO_KEY = {404: "tenant_not_found key_not_found"}
_MODEL = {404: "model_not_found", 409: _BARRED}
_RUNNING = {
    400: "context_length_exceeded grammar_failed chat_template_failed",
    409: _BARRED,
    422: "non_finite_logits",
    429: "rate_limit_exceeded concurrency_limit_exceeded queue_full",
    503: "no_pipeline pipeline_down overloaded queue_timeout",
}
_STORING = {403: "source_forbidden quota_exceeded", 507: "no_space"}
_SGLANG: dict[int, Shape | list[Shape]] = {200: a.SglangResult, 400: a.SglangResult}
_LOAD = {"lora_name": "support", "lora_path": "/adapters/support"}
_STREAMS = (
    "With `stream`, the answer is server-sent events that end with `[DONE]`; a failure after the "
    "first token is an event that holds `error`. An adapter's answer has the header "
    "`X-Lorafleet-Adapter: NAME@VERSION`, and a partial one's `X-Lorafleet-Coverage: partial`."
)

# fmt: off
OPERATIONS = {
    "Generating": [
        Operation(
            "POST /v1/chat/completions", "generate", "Answer a chat",
            f"As OpenAI's, with vLLM's further parameters. {_STREAMS}",
            {200: [o.ChatCompletion, "text/event-stream"]}, _MODEL | _RUNNING, generation.ChatBody,
            example={"model": "support", "messages": [{"role": "user", "content": "Hello!"}]},
        ),
        Operation(
            "POST /v1/completions", "generate", "Continue a text",
            f"Takes text or token ids. `echo` with `logprobs` scores the prompt. {_STREAMS}",
            {200: [o.Completion, "text/event-stream"]}, _MODEL | _RUNNING,
            generation.CompletionBody,
            example={"model": "support", "prompt": "Once upon a time", "max_tokens": 16},
        ),
        Operation(
            "GET /v1/models", "generate", "List models",
            "The base, and each of the tenant's adapters that has traffic.", {200: o.Models},
        ),
        Operation(
            "GET /v1/models/{model}", "generate", "Show a model",
            "The card of the base or of an adapter.", {200: o.ModelCard}, {404: "model_not_found"},
        ),
    ],
    "Adapters": [
        Operation(
            "PUT /v1/adapters/{name}", "manage", "Register an adapter",
            "Send a PEFT folder's files, one zip or tar of it, or a `source` for the server to "
            "fetch. 201 is a new version; 200 is a dry run, or content that the name has already. "
            "A refusal stores nothing, and carries the report as `error.report`.",
            {201: a.Report, 200: a.Report}, {400: "invalid_name", 422: _VERDICTS} | _STORING,
            adapters.SourceBody, adapters.Registration, {"source": "/adapters/support"}, True,
        ),
        Operation(
            "GET /v1/adapters", "generate", "List adapters",
            "By name, with those that have no traffic.", {200: a.Page[a.Entry]},
            query=adapters.Paging,
        ),
        Operation(
            "GET /v1/adapters/{name}", "generate", "Show an adapter",
            "The report of `NAME@VERSION` or of the version with most traffic, with the name's "
            "versions and where it is resident.", {200: a.Adapter}, _NO_ADAPTER,
        ),
        Operation(
            "PATCH /v1/adapters/{name}", "manage", "Move traffic, pin, or limit versions",
            "For a canary or a rollback. New requests on every router see it once it has returned.",
            {200: [a.Adapter, a.Entry]},
            _NO_ADAPTER | {
                400: "unknown_version invalid_name", 403: "quota_exceeded",
                409: f"no_slot_to_pin no_active_version {_BARRED}",
            },
            adapters.Patch, example={"traffic": {"1": 90, "2": 10}},
        ),
        Operation(
            "DELETE /v1/adapters/{name}", "manage", "Delete an adapter or a version",
            "`NAME@VERSION` deletes one version. Running requests finish first.", {204: None},
            _NO_ADAPTER | {409: "version_in_use"}, query=fields.Body,
        ),
        Operation(
            "POST /v1/adapters/{name}:verify", "generate", "See that an adapter acts",
            "Runs one prompt on a live pipeline with the adapter and without, and compares the "
            "last logits. Takes `NAME@VERSION` too.",
            {200: a.Verified}, _NO_ADAPTER | _RUNNING, verify.VerifyBody,
        ),
        Operation(
            "GET /v1/deployment", "generate", "Describe the deployment",
            "The model, its stages, what an adapter may target, and whose key this is.",
            {200: a.Deployment},
        ),
    ],
    "Account": [
        Operation(
            "GET /v1/usage", "manage", "Show usage",
            "Requests and tokens by day and version.", {200: a.Usage}, query=usage_audit.Period,
        ),
        Operation(
            "GET /v1/audit", "manage", "List changes",
            "Who changed what, oldest first.", {200: a.Page[a.Change]},
            query=usage_audit.AuditQuery,
        ),
    ],
    "vLLM and SGLang": [
        Operation(
            "POST /v1/load_lora_adapter", "manage", "Load, as in vLLM",
            "Registers `lora_path` and gives it all traffic. Other content under a served name "
            "needs `load_inplace`.", {200: "text/plain"},
            {400: f"name_in_use invalid_name {_VERDICTS}"} | _STORING, vllm_sglang.VllmLoad,
            example=_LOAD,
        ),
        Operation(
            "POST /v1/unload_lora_adapter", "manage", "Unload, as in vLLM",
            "The name then has no traffic. Its versions stay stored.", {200: "text/plain"},
            _NO_ADAPTER, vllm_sglang.VllmUnload, example={"lora_name": "support"},
        ),
        Operation(
            "POST /load_lora_adapter", "manage", "Load, as in SGLang",
            "Registers `lora_path` and gives it all traffic. A refusal, or other content under a "
            "served name, is a 400 with `success` false.",
            _SGLANG | {403: a.SglangResult}, _STORING, vllm_sglang.SglangLoad, example=_LOAD,
        ),
        Operation(
            "POST /unload_lora_adapter", "manage", "Unload, as in SGLang",
            "The name then has no traffic. Its versions stay stored.", _SGLANG,
            body=vllm_sglang.Unload, example={"lora_name": "support"},
        ),
        Operation(
            "POST /tokenize", "generate", "Tokenize",
            "A `prompt` or `messages`, with the model's own tokens and chat template.",
            {200: o.Tokenized}, _MODEL, tokenize.TokenizeBody, example={"prompt": "Hello!"},
        ),
        Operation(
            "POST /detokenize", "generate", "Detokenize", "Token ids, as text.",
            {200: o.Detokenized}, _MODEL, tokenize.DetokenizeBody, example={"tokens": [40, 41]},
        ),
    ],
    "Tenants": [
        Operation(
            "POST /admin/tenants", "admin", "Make a tenant",
            "Its first key has the scope `manage`.", {201: a.TenantWithSecret},
            {409: "tenant_exists"}, admin.NewTenant, example={"name": "acme"},
        ),
        Operation(
            "GET /admin/tenants", "admin", "List tenants", "By name.", {200: a.Page[a.Tenant]},
            query=adapters.Paging,
        ),
        Operation(
            "GET /admin/tenants/{tenant}", "admin", "Show a tenant",
            "Its weight, quota, storage and keys.", {200: a.Tenant}, _NO_TENANT,
        ),
        Operation(
            "PATCH /admin/tenants/{tenant}", "admin", "Change a tenant",
            "Limits that `quota` does not name stay, and null lifts one.", {200: a.Tenant},
            _NO_TENANT, admin.TenantPatch, example={"quota": {"adapters": 100}},
        ),
        Operation(
            "DELETE /admin/tenants/{tenant}", "admin", "Delete a tenant",
            "Its keys and adapters go too. The tenant `default` cannot be deleted.", {204: None},
            _NO_TENANT | {409: "tenant_in_use"},
        ),
        Operation(
            "GET /admin/tenants/{tenant}/keys", "admin", "List keys",
            "Their ids and scopes. The keys themselves are not stored.", {200: a.Listing[a.Key]},
            _NO_TENANT,
        ),
        Operation(
            "POST /admin/tenants/{tenant}/keys", "admin", "Add a key",
            "A `generate` key may generate, list, show and verify. A `manage` key may do all.",
            {201: a.KeyWithSecret}, _NO_TENANT | {409: "too_many_keys"}, admin.NewKey,
        ),
        Operation(
            "POST /admin/tenants/{tenant}/keys/{key}:rotate", "admin", "Rotate a key",
            "Revokes it, and makes another of the same scope.", {201: a.KeyWithSecret}, _NO_KEY,
        ),
        Operation(
            "DELETE /admin/tenants/{tenant}/keys/{key}", "admin", "Revoke a key",
            "New requests with it get 401.", {204: None}, _NO_KEY,
        ),
        Operation(
            "GET /admin/tenants/{tenant}/usage", "admin", "Show a tenant's usage",
            "Of a deleted tenant too.", {200: a.Usage}, _NO_TENANT, query=admin.PastPeriod,
        ),
        Operation(
            "GET /admin/tenants/{tenant}/audit", "admin", "List a tenant's changes",
            "Of a deleted tenant too.", {200: a.Page[a.Change]}, _NO_TENANT, query=admin.PastTrail,
        ),
    ],
    "Operating": [
        Operation(
            "GET /health", "none", "Tell that the router lives", "For a liveness probe.",
            {200: a.Health},
        ),
        Operation(
            "GET /ready", "none", "Tell that it can serve",
            "A whole pipeline answers, and the catalogue is in reach or still cached.",
            {200: a.Ready}, {503: "no_pipeline catalogue_unavailable"},
        ),
        Operation(
            "GET /metrics", "metrics", "Give metrics to Prometheus",
            "Any router speaks for the whole cluster.", {200: "text/plain"},
        ),
    ],
    "Pages": [
        Operation("GET /", "none", "Go to the console", "Redirects to /ui.", {307: None}),
        Operation(
            "GET /ui", "none", "Open the console", "The page asks for a key.",
            {200: "text/html", 304: None},
        ),
        Operation(
            "GET /ui/{file}", "none", "Get a page's file", "A script, style sheet or picture.",
            {200: "*/*", 304: None, 307: None}, {404: "not_found"},
        ),
        Operation(
            "GET /docs", "none", "Open this reference", "The OpenAPI document, as a page.",
            {200: "text/html", 304: None},
        ),
        Operation(
            "GET /openapi.json", "none", "Get the OpenAPI document", "It describes every route.",
            {200: "application/json"},
        ),
    ],
}
# fmt: on
