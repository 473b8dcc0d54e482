"""The error codes that routes list for each kind of work, as words for each status."""

VERDICTS = (
    "invalid_adapter unsupported unknown_module shape_mismatch rank_too_high non_finite "
    "other_base applies_nowhere partial_coverage no_effect"
)
BARRED = "applies_nowhere partial_coverage rank_too_high"
NO_ADAPTER = {404: "adapter_not_found"}
NO_TENANT = {404: "tenant_not_found"}
NO_KEY = {404: "tenant_not_found key_not_found"}
NO_MODEL = {404: "model_not_found"}
MODEL = NO_MODEL | {409: BARRED, 429: "concurrency_limit_exceeded"}
RUNNING = {
    400: "context_length_exceeded grammar_failed chat_template_failed reply_too_large wrong_task "
    "missing_trigger",
    408: "client_too_slow",
    409: BARRED,
    422: "non_finite_logits",
    429: "rate_limit_exceeded concurrency_limit_exceeded queue_full",
    503: "no_pipeline pipeline_down overloaded queue_timeout",
}
STORING = {403: "source_forbidden quota_exceeded", 507: "no_space"}
REGISTERING = STORING | {400: "invalid_name", 422: VERDICTS}
WAITING = {429: "queue_full", 503: "no_pipeline pipeline_down adapter_unavailable overloaded"}
LOADING = STORING | {400: f"name_in_use invalid_name {VERDICTS}"}
CHANGING = {
    400: "unknown_version invalid_name wrong_task",
    403: "quota_exceeded",
    409: f"no_slot_to_pin no_active_version {BARRED}",
}
ROLLING_BACK = NO_ADAPTER | {409: f"nothing_to_roll_back_to {BARRED}"}
