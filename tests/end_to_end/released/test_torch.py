"""A sampler's state that 0.1.0 saved over an `ImageFolder` or a `ConcatDataset` gives the same samples, or raises."""

import itertools
import json

import pytest
import torch

from tests.end_to_end.released import cases, torch_cases
from tiercache import StateError
from tiercache_adapters.torch import Loader, Sampler

FACTS = json.loads((cases.FOLDER / "torch.json").read_text())


@pytest.fixture(autouse=True)
def _objects(node, store):
    torch_cases.put_objects(store)


@pytest.mark.parametrize(("folder", "wrap"), [*(("plain", wrap) for wrap in torch_cases.WRAPS), ("images", "itself")])
def test_a_state_resumes_on_the_same_samples(folder, wrap):
    data, facts = torch_cases.dataset(folder, wrap), FACTS[f"{folder} {wrap}"]
    (sampler := Sampler(data, 4)).load_state_dict(facts["state"])
    assert torch_cases.two_passes(data, sampler) == facts["rest"]


def test_the_earlier_order_lasts_through_later_states_and_in_a_loader():
    data, facts = torch_cases.dataset("images", "itself"), FACTS["images itself"]
    (sampler := Sampler(data, 4)).load_state_dict(facts["state"])
    list(itertools.islice(sampler, 4))
    with Loader(data, 4, shuffle=True, collate=list) as loader:
        loader.load_state_dict(sampler.state_dict())
        assert [list(sample) for _ in range(2) for batch in loader for sample in batch] == facts["rest"][4:]


@pytest.mark.parametrize("wrap", ["Subset", "ConcatDataset", "wrapper"])
def test_a_state_is_refused_where_its_indices_now_mean_other_samples(wrap):
    with pytest.raises(StateError, match="another dataset"):
        Sampler(torch_cases.dataset("images", wrap), 4).load_state_dict(FACTS[f"images {wrap}"]["state"])


def test_a_prefetch_samplers_state_resumes_unless_the_order_has_changed():
    data, state = torch_cases.dataset("plain", "itself"), torch.load(cases.FOLDER / "prefetch-sampler.pt")
    (sampler := torch_cases.prefetch_sampler(data)).load_state_dict(state)
    assert torch_cases.two_passes(data, sampler) == FACTS["PrefetchSampler"]
    with pytest.raises(StateError, match="another order"):
        torch_cases.prefetch_sampler(torch_cases.dataset("images", "itself")).load_state_dict(state)
