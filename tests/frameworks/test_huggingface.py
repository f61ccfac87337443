"""A `Loader` under Accelerate, and our `Trainer`, on two real gloo ranks and in one process."""

import itertools

import numpy as np
import pytest
import torch
import transformers
from accelerate import Accelerator, skip_first_batches
from tokenizers import Tokenizer, models
from torch.utils.data import DataLoader

import tiercache
from tests.formats.records import jsonl_of
from tests.frameworks import huggingface_jobs as jobs
from tests.frameworks import huggingface_rank
from tests.frameworks.examples import run_example
from tests.frameworks.gloo import results_of_ranks
from tests.frameworks.huggingface_rank import SIZES, numbers_of
from tiercache_adapters.huggingface import Trainer
from tiercache_adapters.torch import Loader

ALL = list(range(37))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return jobs.write_rows(tmp_path_factory.mktemp("ranks") / "rows.jsonl").parent


@pytest.fixture(scope="module")
def ranks(_node, folder):
    return results_of_ranks(huggingface_rank, _node, folder, folder / "rows.jsonl")


@pytest.fixture
def data(node, folder):
    return jobs.numbered(folder / "rows.jsonl", 37)


def flat(batches):
    return list(itertools.chain(*batches))


def test_load_state_resumes_with_or_without_skip_first_batches(ranks):
    for rank in ranks:
        for case, (unbroken, rest) in rank["resumed"].items():
            assert rest == unbroken != [], case


def test_skip_first_batches_gives_the_rest_of_the_epoch_and_keeps_the_state_true(ranks):
    for found in (rank["skipped"] for rank in ranks):
        assert found["seen"] == [list(pair) for pair in zip(found["epochs"][1][2:], (24, 32, 37), strict=True)]
        assert (found["length"], found["keeps_rng"], found["next"]) == (3, True, found["epochs"][2])


@pytest.mark.parametrize("size", SIZES)
def test_gather_for_metrics_has_each_sample_once_and_in_order(ranks, size):
    expected = {"tensors": list(range(size)), "objects": [f"n{n}" for n in range(size)], "repeated": size}
    assert [rank["gathered"][str(size)] for rank in ranks] == [expected] * 2


def test_gather_for_metrics_leaves_out_the_stand_ins_of_skipped_samples(ranks):
    assert sorted(ranks[0]["shuffled"]["tensors"]) == [n for n in ALL if n != 5]


def test_the_last_partial_accumulation_is_applied(ranks):
    syncs = [False, True, False, True, True, False, True, True]
    weight = (37 + 21) / 2 / 2  # each sample's gradient is 1, averaged over ranks and accumulated steps
    assert [rank["accumulated"] for rank in ranks] == [{"syncs": syncs, "weight": weight, "is_in": False}] * 2


def test_the_trainer_sees_every_sample_once_in_each_epoch(ranks):
    first, second = (rank["trained"]["seen"] for rank in ranks)
    epochs = [flat(first[at : at + 5] + second[at : at + 5]) for at in (0, 5, 10)]
    assert list(map(sorted, epochs)) == [ALL] * 3
    assert epochs[0] != epochs[1] != epochs[2]
    assert [rank["trained"]["sizes"] for rank in ranks] == [[4, 4, 4, 4, 3] * 3] * 2


@pytest.mark.parametrize(("step", "batches"), [(2, 4), (3, 5), (7, 12)])
def test_the_trainer_resumes_to_the_same_weights(ranks, step, batches):
    for rank in ranks:
        unbroken, resumed = rank["trained"], rank["from"][str(step)]
        assert resumed["seen"] == unbroken["seen"][batches:]
        assert (resumed["steps"], resumed["weights"]) == (9, unbroken["weights"])


def test_a_checkpoint_of_two_ranks_resumes_on_one(ranks, data, folder, tmp_path):
    first, second = (rank["trained"]["seen"][7:] for rank in ranks)
    alone = jobs.trained(data, tmp_path, folder / "run/checkpoint-4")
    assert list(map(sorted, alone["seen"])) == [sorted(a + b) for a, b in zip(first, second, strict=True)]


def test_the_logs_have_the_report(ranks):
    logs = ranks[0]["trained"]["logs"]
    assert [entry["tiercache/batches"] for entry in logs] == [2, 4, 5] * 3 + [5]
    assert (logs[-1]["tiercache/epoch"], logs[-1]["tiercache/hit_rate"]) == (2, 1)


@pytest.mark.parametrize("size", SIZES)
def test_evaluation_counts_each_sample_once(ranks, data, tmp_path, size):
    data, rows = data.select(range(size)), data.__getitems__(range(size))
    stock = transformers.Trainer(jobs.tiny_model(), jobs.arguments(tmp_path)).evaluate(rows)
    model = jobs.tiny_model(transformers.AutoModelForSequenceClassification)
    output = model(**transformers.default_data_collator(list(map(jobs.with_label, rows))))
    for rank in ranks:
        expected = {"loss": pytest.approx(stock["eval_loss"], 1e-5), "numbers": list(range(size)), "rows": [size] * 2}
        assert rank["evaluated"][str(size)] == expected
        np.testing.assert_allclose(rank["classified"][str(size)]["logits"], output.logits.detach(), atol=1e-5)
        assert rank["classified"][str(size)]["loss"] == pytest.approx(output.loss.item(), 1e-5)


def test_split_batches_gives_the_same_loss(ranks):
    assert ranks[0]["split"] == pytest.approx(ranks[0]["classified"]["17"]["loss"], 1e-5)


@pytest.mark.parametrize("length", [{}, {"max_steps": 12}], ids=["epochs", "max_steps"])
def test_another_batch_size_needs_strict_false_and_loses_no_sample(ranks, data, folder, tmp_path, length):
    checkpoint, options = folder / "run/checkpoint-4", {"per_device_train_batch_size": 5, **length}
    with pytest.raises(tiercache.StateError, match=r"strict=False.*argument of train\(\)"):
        jobs.trained(data, tmp_path, checkpoint, **options)
    resumed = jobs.trained(data, tmp_path, checkpoint, strict=False, **options)
    seen = flat(batch for rank in ranks for batch in rank["trained"]["seen"][5:7]) + flat(resumed["seen"])
    assert sorted(seen[:37]) == sorted(seen[37:74]) == ALL
    assert (resumed["steps"], len(seen)) == ((12, 74 + 10) if length else (11, 74))


def test_a_checkpoint_that_lacks_the_position_resumes_by_its_step_and_a_damaged_one_is_named(data, tmp_path, caplog):
    unbroken = jobs.trained(data, tmp_path, num_train_epochs=2)
    (path := tmp_path / "checkpoint-4/tiercache_state.json").write_text("{")
    with pytest.raises(tiercache.StateError, match=r"tiercache_state\.json is damaged"):
        jobs.trained(data, tmp_path / "again", path.parent)
    path.unlink()
    resumed = jobs.trained(data, tmp_path / "again", path.parent, num_train_epochs=2)
    assert (resumed["seen"], resumed["weights"]) == (unbroken["seen"][7:], unbroken["weights"])
    assert "has no tiercache_state.json" in caplog.text
    with pytest.raises(tiercache.StateError, match="cannot resume from"):
        jobs.trained(data.select(range(30)), tmp_path / "again", tmp_path / "checkpoint-1")


def test_a_checkpoint_made_before_the_optimizers_step_reads_that_steps_batches_again(data, tmp_path):
    class Signalled(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step == 1:
                trainer._save_checkpoint(trainer.model, trial=None)  # as `enable_jit_checkpoint` does

    options = jobs.arguments(tmp_path, max_steps=3, save_strategy="no")
    (trainer := Trainer(model := jobs.tiny_model(), options, train_dataset=data, callbacks=[Signalled])).train()
    Trainer(again := jobs.tiny_model(), options, train_dataset=data).train(resume_from_checkpoint=True)
    assert [call["input_ids"].tolist() for call in again.calls] == [c["input_ids"].tolist() for c in model.calls[1:]]


def test_what_the_trainer_cannot_do_is_refused(data, tmp_path):
    with pytest.raises(tiercache.ConfigError, match="give the Trainer max_steps"):
        Trainer(jobs.tiny_model(), jobs.arguments(tmp_path), loader_options={"steps": 3})
    with pytest.raises(tiercache.ConfigError, match="buckets"):
        jobs.trained(data, tmp_path, train_sampling_strategy="group_by_length")


def test_a_stream_keeps_the_stock_loader(tmp_path, data):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(data.__getitems__(range(16)))

    assert flat(jobs.trained(Stream(), tmp_path, max_steps=1)["seen"]) == list(range(16))


def test_a_loader_is_a_data_loader_only_to_accelerate(data):
    loader = Loader(data, 16, shuffle=True)
    assert Accelerator(cpu=True).prepare(loader) is loader
    assert not isinstance(loader, DataLoader)
    assert not any(hasattr(loader, name) for name in ("batch_sampler", "collate_fn"))
    epochs = [numbers_of(loader) for _ in range(2)]
    loader.set_epoch(0)
    next(iter(loader))
    assert numbers_of(skip_first_batches(loader, 1)) == epochs[0][1:]
    loader.set_epoch(0)
    assert (numbers_of(skip_first_batches(loader, 9)), numbers_of(loader)) == ([], epochs[1])


def test_load_state_takes_strict_false_and_needs_none_for_an_evaluation_loader(data, tmp_path):
    def prepared(train_size, eval_size):
        accelerator = Accelerator(cpu=True)
        return accelerator, *accelerator.prepare(Loader(data, train_size, shuffle=True), Loader(data, eval_size))

    accelerator, train, validation = prepared(8, 8)
    before = numbers_of(itertools.islice(train, 2))
    list(validation)
    accelerator.save_state(tmp_path)
    accelerator, _, validation = prepared(8, 5)
    accelerator.load_state(tmp_path)
    assert flat(numbers_of(validation)) == ALL
    accelerator, train, _ = prepared(5, 8)
    with pytest.raises(tiercache.StateError, match=r"global batch is 8.*argument of load_state\(\)"):
        accelerator.load_state(tmp_path)
    accelerator.load_state(tmp_path, strict=False)
    assert sorted(flat(before + numbers_of(train))) == ALL


def test_skipping_all_batches_after_a_state_from_an_epochs_end_loses_no_epoch(data):
    first, resumed = (Loader(data, 16, shuffle=True) for _ in "ab")
    list(first)
    resumed.load_state_dict(first.state_dict())
    assert (numbers_of(skip_first_batches(resumed, 3)), numbers_of(resumed)) == ([], numbers_of(first))


def test_prepare_refuses_a_loader_that_every_process_would_read_whole(data, monkeypatch):
    monkeypatch.setattr(Accelerator, "num_processes", 2)
    with pytest.raises(tiercache.ConfigError, match="all 2 processes would get the same samples"):
        Accelerator(cpu=True).prepare(Loader(data, 4, rank=0, world_size=1))


def test_prepare_delivers_to_the_accelerators_device(data, monkeypatch):
    monkeypatch.setattr(Accelerator, "device", torch.device("meta"))
    accelerator = Accelerator(cpu=True)
    loaders = accelerator.prepare(*(Loader(data, 4) for _ in "ab"), device_placement=[True, False])
    loaders += (accelerator.prepare(Loader(data, 4, device="cpu")),)
    assert [next(iter(loader))["number"].device.type for loader in loaders] == ["meta", "cpu", "cpu"]


@pytest.mark.parametrize("heading", ["Trainer", "Accelerate"])
def test_the_documented_examples_run_and_resume(node, tmp_path, monkeypatch, heading):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows").mkdir()
    jobs.write_rows(tmp_path / "rows/train.jsonl", range(20))
    jobs.write_rows(tmp_path / "rows/validation.jsonl", range(20, 29))
    replacements, seen = {"s3://bucket/tokenized/": str(tmp_path / "rows")}, []
    for model in (jobs.tiny_model(), jobs.tiny_model()):
        model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: seen.append(len(ids[0])))
        run_example("huggingface.md", heading, replacements, model=model)
    assert seen == [8, 8, 4] * 2 + [8, 1] * 2


def packed_mix(folder, weights):
    """Every token of a source is below 50, or is 50 and over, but for the 0 that ends each document."""
    sources = {}
    for name, first in (("web", 1), ("code", 50)):
        if not (path := folder / f"{name}.jsonl").exists():
            ids = ([first + (n + at * (1 + n // 49)) % 49 for at in range(2 + n % 7)] for n in range(200))
            path.write_bytes(jsonl_of({"input_ids": one} for one in ids))
        sources[name] = tiercache.sequences(tiercache.dataset(path), 12, field="input_ids", eos=0), weights[name]
    return tiercache.mix(sources)


@pytest.mark.parametrize(
    "collator", [None, lambda rows: jobs.collated([row | {"attention_mask": [1] * 12} for row in rows])]
)
def test_a_named_mix_of_packed_rows_trains_with_its_documents_apart(node, tmp_path, collator):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
    options = jobs.arguments(tmp_path, max_steps=1, learning_rate=0, remove_unused_columns=False)
    data, model = packed_mix(tmp_path, {"web": 0.75, "code": 0.25}), jobs.tiny_model()
    result = Trainer(model, options, collator, data, processing_class=tokenizer).train()
    (call,) = model.calls
    assert call.keys() == {"input_ids", "labels", "position_ids", "num_items_in_batch"}
    starts = (call["position_ids"].flatten() == 0).nonzero().flatten()[1:]
    documents = [ids[None] for ids in call["input_ids"].flatten().tensor_split(starts) if len(ids) > 1]
    losses = [model(input_ids=ids, labels=ids).loss.item() for ids in documents]
    assert len(documents) > 12
    assert result.training_loss == pytest.approx(
        np.average(losses, weights=[ids.numel() - 1 for ids in documents]), 1e-4
    )
    assert (result.metrics["tiercache/samples/web"], result.metrics["tiercache/samples/code"]) == (6, 2)


def test_a_mix_resumes_with_new_weights_and_repeats_no_row(node, tmp_path):
    def rows(weights, steps, **options):
        model, data = jobs.tiny_model(), packed_mix(tmp_path, weights)
        (trainer := Trainer(model, jobs.arguments(tmp_path, max_steps=steps), train_dataset=data)).train(**options)
        assert trainer.state.global_step == steps
        return [tuple(row) for call in model.calls for row in call["input_ids"].tolist()]

    before = rows({"web": 0.75, "code": 0.25}, 4)
    after = rows({"web": 0.25, "code": 0.75}, 8, resume_from_checkpoint=True, strict=False)
    assert [sum(max(row) >= 50 for row in part) for part in (before, after)] == [8, 24]
    assert len({*before, *after}) == 64
