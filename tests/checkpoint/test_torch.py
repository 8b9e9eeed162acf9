"""PyTorch's tensors, modules, optimisers and loaders are saved and restored exactly."""

import copy
import signal
import subprocess
import sys

import pytest

from burstlane.checkpoint import Checkpointer, ResumableLoader
from burstlane.cli.main import main
from burstlane.model.errors import InputError
from tests.support.checkpoints import finish, restore, save, start_job, steps

pytestmark = [pytest.mark.torch, pytest.mark.computing]


def assert_identical(found, expected):
    import torch

    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_tensors_of_every_type_and_layout(torch, tmp_path):
    base = torch.randn(6, 8)
    dtypes = ["bfloat16", "float16", "float64", "int8", "bool", "complex64", "float8_e4m3fn"]
    state = {name: base.to(getattr(torch, name)) for name in dtypes}
    state |= {
        "transposed": base.t(),
        "strided": base[1::2, ::3],
        "offset": base[2],
        "one": base[:1, 3],
        "expanded": base[0].expand(3, 8),
        "channels_last": torch.randn(2, 3, 4, 5).bfloat16().to(memory_format=torch.channels_last),
        "conjugate": torch.randn(3, dtype=torch.complex128).conj(),
        "scalar": torch.tensor(2.5),
        "empty": torch.empty(0, 3),
        "parameter": torch.nn.Parameter(base * 2),
        "sparse": base.relu().to_sparse(),
    }
    plain = [torch.bfloat16, torch.device("cuda:1"), base.shape]
    save(tmp_path, 1, [state, plain])
    found, found_plain = restore(tmp_path).state
    assert_identical(found, state)
    assert repr(found_plain) == repr(plain)
    live = {name: torch.zeros_like(tensor) for name, tensor in state.items() if name != "sparse"}
    live["parameter"].requires_grad_()
    restore(tmp_path, [dict(live), []])
    assert_identical(live, {name: state[name] for name in live})
    assert base.untyped_storage().resizable()


def test_cuda_tensors_and_generators(torch, tmp_path, caplog):
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    base = torch.randn(2048, 2048, device="cuda")
    state = [base, base.bfloat16().t(), torch.arange(3)]
    save(tmp_path, 1, state)
    next_draw = torch.rand(4, device="cuda")
    live = [torch.zeros_like(tensor) for tensor in state]
    restore(tmp_path, list(live))
    assert_identical([*live, torch.rand(4, device="cuda")], [*state, next_draw])
    assert "Could not pin" not in caplog.text


def test_a_write_that_the_version_counter_misses_is_saved(torch, tmp_path):
    weights = torch.zeros(1000)
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, weights)
        weights.data[5] = 1
        assert weights._version == 0
        checkpoints.save(2, weights)
    assert restore(tmp_path).state[5] == 1


def training(torch, seed, dtype):
    torch.manual_seed(seed)
    nn, schedulers = torch.nn, torch.optim.lr_scheduler
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 8))
    model[3].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.to(dtype).parameters())
    phases = [schedulers.LinearLR(optimizer), schedulers.MultiStepLR(optimizer, [2, 3])]
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": schedulers.SequentialLR(optimizer, phases, [2]),
        "scaler": torch.amp.GradScaler("cpu"),
        "generator": torch.Generator().manual_seed(seed),
    }


def train(torch, state, steps):
    for _ in range(steps):
        inputs = torch.randn(4, 8, generator=state["generator"]).to(state["model"][0].weight.dtype)
        state["optimizer"].zero_grad()
        state["model"](inputs).square().sum().backward()
        state["optimizer"].step()
        state["scheduler"].step()
    return copy.deepcopy(state["model"].state_dict())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_training_goes_on_identically_however_it_is_restored(torch, tmp_path, dtype):
    state = training(torch, 1, getattr(torch, dtype))
    train(torch, state, 3)
    save(tmp_path, 3, state)
    expected = train(torch, state, 4)

    fresh = training(torch, 2, getattr(torch, dtype))
    for live in (fresh, state):
        address = live["model"][0].weight.data_ptr()
        restore(tmp_path, live)
        assert live["model"][3].weight.data_ptr() == address
        assert_identical(train(torch, live, 4), expected)

    by_hand = training(torch, 3, getattr(torch, dtype))
    found = restore(tmp_path).state
    assert found["model"]["0.weight"] is found["model"]["3.weight"]
    assert found["model"]._metadata == expected._metadata
    for name in ("model", "optimizer", "scheduler"):
        by_hand[name].load_state_dict(found[name])
    by_hand["generator"] = found["generator"]
    assert_identical(train(torch, by_hand, 4), expected)


def test_modules_load_across_wrappers_types_and_laziness(torch, tmp_path):
    nn = torch.nn
    model = nn.Sequential(nn.Linear(2, 3))
    save(tmp_path, 1, torch.compile(model))
    inner = nn.Sequential(torch.compile(nn.Linear(2, 3)))
    for live in (nn.Sequential(nn.LazyLinear(3)), inner, copy.deepcopy(model).double()):
        restore(tmp_path, live)
        assert live[0].weight.tolist() == model[0].weight.tolist()
    for other, why in [(nn.Sequential(nn.Linear(2, 4)), "shape"), (nn.Linear(2, 3), "keys differ")]:
        with pytest.raises(InputError, match=why):
            restore(tmp_path, other)


def test_an_optimiser_is_never_quietly_left_out(torch, tmp_path, caplog):
    saved, live = training(torch, 1, torch.float32), training(torch, 2, torch.float32)
    save(tmp_path, 1, saved)
    fewer = torch.optim.AdamW(live["model"][1].parameters())
    with pytest.raises(InputError, match=r"have \[2\] parameters"):
        restore(tmp_path, {"model": live["model"], "optimizer": fewer})
    assert not live["model"][0].weight.equal(saved["model"][0].weight)
    restore(tmp_path, {"optimizer": live["optimizer"].state_dict()})
    assert "does not restore the optimiser" in caplog.text


def test_tensors_without_plain_data_are_refused(torch, tmp_path):
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(4)
    for tensor in (torch.ones(2, device="meta"), torch.eye(2).to_sparse_csr(), freed, fake):
        with pytest.raises(InputError, match=r"Can't save state\['x'\]"):
            save(tmp_path, 1, {"x": tensor})


def test_an_export_loads_into_the_model_and_needs_no_torch_to_make(torch, tmp_path):
    from safetensors.torch import load_file

    state = training(torch, 1, torch.bfloat16)
    expected = train(torch, state, 2)
    save(tmp_path, 2, state)
    code = (
        "import sys; sys.modules['torch'] = None; from burstlane.cli.main import main; exit(main())"
    )
    command = ["checkpoints", "export", str(tmp_path), str(tmp_path / "out"), "--key", "model"]
    subprocess.run([sys.executable, "-c", code, *command], check=True)
    assert_identical(load_file(tmp_path / "out"), dict(expected))
    assert main(["checkpoints", "verify", str(tmp_path)]) == 0


class Augmented:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        import torch

        return index, torch.full((4,), index / 100) + torch.randn(4)


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_k3_a_resume_in_mid_epoch_or_at_its_end_changes_nothing(torch, tmp_path, workers):
    def attempt(location, seed, stop=None):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(
            torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
        )
        optimizer = torch.optim.Adam(model.parameters())
        each_epoch = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        loader, order = ResumableLoader(Augmented(), 10, **workers), []
        state = [model, optimizer, each_epoch, loader, order]
        with Checkpointer(location) as checkpoints:
            found = checkpoints.restore(into=state)
            step = found.step if found else 0
            for _ in range(loader.epoch, 2):
                for indices, inputs in loader:
                    optimizer.zero_grad()
                    model(inputs).square().mean().backward()
                    optimizer.step()
                    order += indices.tolist()
                    if (step := step + 1) == stop:
                        return checkpoints.save(step, state)
                each_epoch.step()
        return order, model.state_dict()

    order, weights = attempt(tmp_path / "unbroken", 0)
    attempt(tmp_path / "broken", 0, stop=4)
    attempt(tmp_path / "broken", 1, stop=10)
    resumed_order, resumed_weights = attempt(tmp_path / "broken", 2)
    assert sorted(order[:100]) == sorted(order[100:]) == list(range(100))
    assert resumed_order == order
    assert_identical(resumed_weights, weights)


def test_a_notice_to_the_whole_process_group_spares_the_loaders_workers(torch, tmp_path):
    job = start_job("group_notice", tmp_path, start_new_session=True)
    assert finish(job) == [128 + signal.SIGTERM]
    assert steps(tmp_path) == [5]
    assert restore(tmp_path).state["position"] == 10
