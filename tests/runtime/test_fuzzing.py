import re

import pytest
from onnx_frontend.text_models import parse_text_model
from runtime.seed_corpus import FORMATS

import graphkiln


@pytest.mark.parametrize("model_format", FORMATS)
def test_mutated_model_runs_or_is_rejected(run_script, model_format):
    stdout = run_script("from runtime.fuzzer import main; main()", model_format, "--count", 30)
    outcomes = {outcome: int(count) for count, outcome in re.findall(r"[:,] (\d+) ([a-z ]+)", stdout)}
    assert sum(outcomes.values()) == 30
    assert min(outcomes["ran"], outcomes["rejected"]) > 0


def test_attribute_rejected_by_onnx_function_body_raises_error():
    proto = parse_text_model("(uint8[5,2] x) => (y) { y = Pack<group_size=5, radix=0>(x) }", opset=29)
    with pytest.raises(graphkiln.GraphkilnError, match=r"node 'Pack y'.*radix"):
        graphkiln.load(proto)
