"""An adapter for each kind of job on one base, with PEFT's model of it."""

import dataclasses

import torch

from lorafleet.registry.planning.mixing import Part, write_mix
from lorafleet.replicas.messages import Task
from support import oracle
from support.models import deploy, prompt

TRIGGER = [11, 12, 13]
CLASSIFIER, EMBEDDER = {"task_type": "SEQ_CLS"}, {"task_type": "FEATURE_EXTRACTION"}


def save_mix(base, weights, folder):
    parts = [Part(f"{i}@1", w, path, True) for i, (path, w) in enumerate(weights.items())]
    folder.mkdir()
    write_mix(parts, deploy(base), folder, lambda size: None)
    return folder


@dataclasses.dataclass
class Job:
    folder: object  # None for the base
    peft: object
    fields: dict = dataclasses.field(default_factory=dict)  # of its requests

    def submit(self, pipeline, tokens):
        ref = self.folder and pipeline.add(self.folder)
        return pipeline.submit(tokens, ref, job=self.fields)

    def values(self, peft, tokens, answer):
        """Ours and PEFT's, with a sum of hidden states as their mean."""
        if "task" not in self.fields:
            return torch.tensor(answer.logprobs), oracle.scores(peft, tokens + answer.tokens)
        first = self.fields.get("pool_from", -1)
        rows = len(tokens[first:])
        return answer.pooled / rows, oracle.pooled(peft, tokens, first) / rows

    def assert_exact(self, tokens, answer):
        assert answer.failure is None
        if "task" not in self.fields:
            return oracle.assert_equals_oracle(self.peft, tokens, answer.tokens, answer.logprobs)
        torch.testing.assert_close(
            *self.values(self.peft, tokens, answer), atol=oracle.TOLERANCE, rtol=0
        )


def every_job(base, root, targets, length=100, trigger_at=70):
    """Returns a prompt and the jobs by name. Each adapter is shown to change PEFT's answer."""
    tokens = prompt(length)
    tokens[5:8] = tokens[trigger_at : trigger_at + 3] = TRIGGER  # only the last one counts

    def job(name, task=None, fields=None, **options):
        task = task or {}
        options = {"seed": len(jobs), "target_modules": targets, "strength": 0.1} | options
        folder = oracle.save_adapter(base, root / name, **task, **options)
        jobs[name] = Job(folder, oracle.load_oracle(base, folder, **task), fields or {})

    embed, mean = {"task": Task.EMBED}, {"task": Task.EMBED, "pool_from": 2}
    jobs = {"base": Job(None, oracle.load_oracle(base))}
    jobs["base, embedding"] = Job(None, oracle.load_oracle(base, **EMBEDDER), embed)
    job("plain")
    job("other", r=7, use_rslora=True, target_modules=targets[1:])
    job("activated", fields={"active_from": trigger_at}, alora_invocation_tokens=TRIGGER)
    job("classifier", CLASSIFIER, {"task": Task.CLASSIFY})
    job("last token", EMBEDDER, embed, use_dora=True)
    job("mean", EMBEDDER, mean)
    weights = {jobs["plain"].folder: 0.7, jobs["other"].folder: -0.3}
    jobs["mix"] = Job(save_mix(base, weights, root / "mix"), oracle.mixed(base, weights))
    for name, own in jobs.items():
        if own.folder and "task" not in own.fields:
            oracle.assert_has_effect(own.peft, jobs["base"].peft, tokens)
        elif own.folder:
            first = own.fields.get("pool_from", -1)
            adapted = oracle.pooled(own.peft, tokens, first)
            own.peft.base_model.model.apply(lambda m: _scale(m, 0))
            assert (adapted - oracle.pooled(own.peft, tokens, first)).abs().max() > 0.05, name
            own.peft.base_model.model.apply(lambda m: _scale(m, 1))
    return tokens, jobs


def _scale(module, factor):
    if hasattr(module, "set_scale"):
        module.set_scale("default", factor)
