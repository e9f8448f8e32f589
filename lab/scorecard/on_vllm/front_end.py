"""Right tokens, and wrong text."""

from vllm.sampling_params import RequestOutputKind, SamplingParams

from lab import models
from lab.engines import driver
from lab.faults import front_end
from lab.models import oracle
from lab.scenarios.defects import prompt
from lab.scorecard.case import Case, Seen, struck


def sliced_twice(defective: bool) -> Seen:
    if defective:
        front_end.delta_sliced_twice(struck)
    model, question, text = models.tiny("llama"), prompt(1, 20), ""
    right = "".join(chr(token) for token in oracle.greedy(model, question, 8) if token)
    engine = driver.start(model).llm_engine
    params = SamplingParams(
        temperature=0, max_tokens=8, ignore_eos=True, output_kind=RequestOutputKind.DELTA
    )
    engine.add_request("victim", {"prompt_token_ids": question}, params)
    while engine.has_unfinished_requests():
        text += "".join(output.outputs[0].text for output in engine.step())
    return Seen(wrong=text != right)


CASES = [
    Case(
        70,
        "vllm-0.35",
        "SGLang's mistake, in vLLM's detokenizer",
        sliced_twice,
        stand_in="vLLM's front end",
        note="The text is judged after it has left.",
    )
]
